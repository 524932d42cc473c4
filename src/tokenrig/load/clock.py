"""The run's clock, and the kernel's receive stamps mapped onto it."""

import socket
import struct
import sys
import time

# The socket module has no name for this Linux option.
SO_TIMESTAMPNS = 35
STAMP_SPACE = 64
_TIMESPEC = struct.Struct("qq")
_STEP_NS = 200_000
_STAMP_WAIT_S = 0.25


class Clock:
    """Nanoseconds since `epoch_ns` on the monotonic clock."""

    def __init__(self, epoch_ns: int) -> None:
        self.epoch_ns = epoch_ns
        self._wall_epoch_ns = self._find_wall_epoch()[1]

    def now(self) -> int:
        return time.monotonic_ns() - self.epoch_ns

    def stamp_now(self) -> bytes:
        """A stamp in the kernel's form, for a read that came without one."""
        return _TIMESPEC.pack(*divmod(self.now() + self._wall_epoch_ns, 1_000_000_000))

    def read(self, stamp: bytes) -> int:
        seconds, nanos = _TIMESPEC.unpack(stamp)
        return int(seconds * 1_000_000_000 + nanos - self._wall_epoch_ns)

    def read_all(self, stamps: list[bytes]) -> list[int]:
        epoch = self._wall_epoch_ns
        return [seconds * 1_000_000_000 + nanos - epoch for seconds, nanos in _TIMESPEC.iter_unpack(b"".join(stamps))]

    def follow_wall_clock(self) -> int:
        """How far the wall clock has jumped since the last call. Slewing moves both clocks alike, so it is no jump."""
        doubt, wall_epoch_ns = self._find_wall_epoch()
        step = abs(wall_epoch_ns - self._wall_epoch_ns)
        if step < _STEP_NS + doubt:
            return 0
        self._wall_epoch_ns = wall_epoch_ns
        return step

    def _find_wall_epoch(self) -> tuple[int, int]:
        tries = []
        for _ in range(3):
            before, wall, after = self.now(), time.time_ns(), self.now()
            tries.append((after - before, wall - (before + after) // 2))
        return min(tries)


def hold_kernel_stamps() -> socket.socket | None:
    """A socket that keeps stamping on while it is open, or None where the kernel gives no stamps.

    Stamping starts a few milliseconds after the first socket asks for it, so this waits for a real stamp.
    """
    if sys.platform != "linux" or struct.calcsize("l") != 8:
        return None
    try:
        with socket.create_server(("127.0.0.1", 0)) as door, socket.create_connection(door.getsockname()) as sender:
            sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with door.accept()[0] as receiver:
                receiver.settimeout(1)
                receiver.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
                give_up = time.monotonic() + _STAMP_WAIT_S
                while time.monotonic() < give_up:
                    sender.send(b".")
                    if receiver.recvmsg(1, STAMP_SPACE)[1]:
                        return receiver.dup()
                    time.sleep(0.001)
    except OSError:
        pass
    return None
