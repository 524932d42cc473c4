"""The process that holds one end's NIXL agent. UCX reads its settings once, so each environment gets a new one."""

import ctypes
import os
import re
import signal
import socket
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from tokenrig.deploy.link import messages as m
from tokenrig.kvlink.nixl import Agent, NixlError, Span

_PR_SET_PDEATHSIG = 1
_FILL_STEP = 1 << 20


def _blocks(size: int, block: int, *, arriving: bool) -> list[Span]:
    """Blocks arrive in reverse order. Like a paged cache's, they are then not adjacent, and NIXL cannot merge them."""
    if size > block * m.MAX_BLOCKS:
        raise NixlError(f"a transfer has at most {m.MAX_BLOCKS} blocks")
    spans = [(start, min(block, size - start)) for start in range(0, size, block)]
    return [(size - start - length, length) for start, length in spans] if arriving else spans


def _interface_counters() -> dict[str, tuple[int, int]]:
    with suppress(OSError):
        rows = (line.rpartition(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
        return {name.strip(): (int(row.split()[0]), int(row.split()[8])) for name, _, row in rows}
    return {}


def _system_fact(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text().strip()
    return ""


class _End:
    def __init__(self, size: int) -> None:
        free = re.search(r"MemAvailable:\s*(\d+)", _system_fact("/proc/meminfo"))
        if free and 2 * size > int(free[1]) * 1024:
            raise NixlError(f"{size} bytes is over half of the free memory: use smaller --sizes")
        self._agent = Agent()
        buffer, self._address = self._agent.register(size)
        self._memory = memoryview(buffer)
        self._peer: str | None = None

    def ready(self) -> m.Ready:
        host = _system_fact("/proc/sys/kernel/random/boot_id") or None
        return m.Ready(self._agent.metadata(), self._address, host, {})

    def answer(self, request: m.Message) -> m.Message:
        match request:
            case m.Fill(size) if size <= len(self._memory):
                source = np.random.SFC64()
                for start in range(0, size, _FILL_STEP):
                    length = min(_FILL_STEP, size - start)
                    self._memory[start : start + length] = source.random_raw(length // 8 + 1).tobytes()[:length]
                return m.Checksum(zlib.crc32(self._memory[:size]))
            case m.Check(size, block):
                value = 0
                for start, length in _blocks(size, block, arriving=True):
                    value = zlib.crc32(self._memory[start : start + length], value)
                return m.Checksum(value)
            case m.Await(notice, timeout):
                give_up = time.monotonic() + timeout
                while notice not in self._agent.notices():
                    if time.monotonic() > give_up:
                        raise NixlError(f"the transfer's notification did not arrive in {timeout:g} s")
                    time.sleep(0.001)
                return m.Done()
            case m.Move():
                return self._move(request)
        return m.Failed("a request came out of turn")

    def _move(self, move: m.Move) -> m.Moved:
        self._peer = self._peer or self._agent.add_peer(move.peer.metadata)
        local, remote = (
            [(base + start, length) for start, length in _blocks(move.size, move.block, arriving=move.operation == way)]
            for base, way in ((self._address, "read"), (move.peer.address, "write"))
        )
        before = _interface_counters()
        seconds = self._agent.transfer(
            move.operation, self._peer, local, remote, notice=move.notice, timeout=move.timeout
        )
        grown = {
            name: max(received - before[name][0], sent - before[name][1])
            for name, (received, sent) in _interface_counters().items()
            if name in before
        }
        return m.Moved(seconds, grown or None)


def main() -> None:
    # A call that hangs inside UCX would never notice that the channel has closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = m.Channel(socket.socket(fileno=int(sys.argv[1])), "tokenrig", None)
    with suppress(m.LinkError):
        try:
            end = _End(m.expect(channel.receive(), m.Start).size)
            reply: m.Message = end.ready()
            while True:
                reply = end.answer(channel.ask(reply))
        except NixlError as error:
            channel.send(m.Failed(str(error)))
    os._exit(0)  # NIXL's own teardown may wait for a peer that has gone.


if __name__ == "__main__":
    main()
