"""Starting, reaching and ending the worker processes."""

import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from tokenrig.load.channel import Channel, wait_for_any
from tokenrig.load.ledger import clear_ledger

# Long enough for any pause that a worker can come back from.
SILENCE_LIMIT_S = 60.0
_EXIT_WAIT_S = 2.0


class WorkerDied(Exception):
    def __init__(self, worker: int, how: str) -> None:
        super().__init__(f"worker {worker} {how}")
        self.worker, self.how = worker, how


class Worker:
    def __init__(self, number: int, ledger_fd: int) -> None:
        self.number = number
        self.silent_s = 0.0
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenrig.load.worker", str(theirs.fileno()), str(ledger_fd)],
                pass_fds=(theirs.fileno(), ledger_fd),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                process_group=0,
            )

    def death(self) -> WorkerDied:
        """Make sure that it has ended, and say how it did."""
        if not self.channel.closed:
            self.end(0)
            return WorkerDied(self.number, "stopped answering, and was killed")
        code = self.end(_EXIT_WAIT_S)
        self._log.seek(max(0, self._log.seek(0, 2) - 2000))
        last_words = " | ".join(line.strip() for line in self._log.read().decode(errors="replace").splitlines()[-4:])
        how = f"was ended by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with status {code}"
        return WorkerDied(self.number, f"{how}: {last_words}" if last_words else how)

    def end(self, patience_s: float) -> int:
        self.channel.sock.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(patience_s)
        self._process.kill()
        return self._process.wait()

    def close(self) -> None:
        self.end(_EXIT_WAIT_S)
        self._log.close()


class Crew:
    def __init__(self, size: int) -> None:
        self._ledger = tempfile.TemporaryFile()  # noqa: SIM115
        self.clear_ledger()
        self.workers = [Worker(number, self._ledger.fileno()) for number in range(size)]

    def clear_ledger(self) -> None:
        clear_ledger(self._ledger.fileno())

    def tell(self, message: object) -> None:
        for worker in self.workers:
            worker.channel.send(message)

    def close(self) -> None:
        for worker in self.workers:
            worker.channel.sock.close()
        for worker in self.workers:
            worker.close()
        self._ledger.close()


def listen(workers: list[Worker], seconds: float) -> Iterator[tuple[Worker, object]]:
    """The messages that come within that time. A worker that is gone or long silent gives a WorkerDied."""
    began = time.monotonic()
    wait_for_any([worker.channel for worker in workers], seconds)
    # Time for which this process was itself suspended is no silence of theirs.
    waited = min(time.monotonic() - began, seconds)
    for worker in list(workers):
        worker.silent_s += waited
        while (message := worker.channel.receive()) is not None:
            worker.silent_s = 0.0
            yield worker, message
        if worker.channel.closed or worker.silent_s > SILENCE_LIMIT_S:
            yield worker, worker.death()
