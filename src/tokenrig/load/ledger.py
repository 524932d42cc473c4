"""The few numbers that all workers of a stage share, in a mapped file."""

import fcntl
import mmap
import os
from typing import Self

_SIZE = 24
NEXT, IN_FLIGHT, FREED_AT = range(3)


class Ledger:
    """Hold it with `with` to read or write `cells`. The lock goes with a worker that dies."""

    def __init__(self, fd: int, shared: bool) -> None:
        self._fd = fd if shared else None
        self.cells = memoryview(mmap.mmap(fd, _SIZE)).cast("q")

    def __enter__(self) -> Self:
        if self._fd is not None:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)


def clear_ledger(fd: int) -> None:
    os.pwrite(fd, bytes(_SIZE), 0)
