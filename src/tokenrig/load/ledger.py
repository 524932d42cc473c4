"""The few numbers that all workers of a stage share, in a mapped file."""

import fcntl
import mmap
import os
from typing import Self

CELLS = 3
NEXT, IN_FLIGHT, FREED_AT = range(CELLS)


class Ledger:
    """Hold it with `with` to read or write `cells`. The lock goes with a worker that dies."""

    def __init__(self, fd: int, shared: bool) -> None:
        self._fd = fd if shared else None
        self.cells = memoryview(mmap.mmap(fd, 0)).cast("q")

    def __enter__(self) -> Self:
        if self._fd is not None:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)


def clear_ledger(fd: int, cells: int = CELLS) -> None:
    os.pwrite(fd, bytes(8 * cells), 0)
