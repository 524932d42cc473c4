"""The bridge's side of one node: calls to its agent with a time limit, and its workers' sockets."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import ray

from tokenrig.errors import TokenrigError
from tokenrig.load.cluster.protocol import CHUNK_BYTES, LOST_AFTER_S, Down, Gone, Refusal, Up
from tokenrig.record.model import NodeClock

START_PATIENCE_S = 60.0
_PINGS = 24


class NodeError(TokenrigError):
    def __init__(self, address: str, cause: str) -> None:
        super().__init__(f"--ray: node {address}: {cause}")
        self.cause = cause


async def answer(address: str, call: Any, seconds: float) -> Any:
    try:
        result = await asyncio.wait_for(call, seconds)
    except TimeoutError:
        raise NodeError(address, f"no answer for {seconds:g} s") from None
    except ray.exceptions.RayError as error:
        raise NodeError(address, str(error).strip().splitlines()[-1][:300]) from None
    if isinstance(result, Refusal):
        raise NodeError(address, result.message)
    return result


class Link:
    def __init__(self, address: str, agent: Any, is_remote: bool, tell: Callable[[Gone], None]) -> None:
        self.address, self.agent, self.is_remote, self._tell = address, agent, is_remote, tell
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._down, self._has_down = Down(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._pushing = asyncio.Lock()
        self._is_lost = False

    async def call(self, method: str, *arguments: object, seconds: float = LOST_AFTER_S) -> Any:
        return await answer(self.address, getattr(self.agent, method).remote(*arguments), seconds)

    def attach(self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers[number] = writer
        writer.transport.set_write_buffer_limits(CHUNK_BYTES)
        self._start(self._read(number, reader))

    async def copy(self, name: str, path: Path) -> None:
        with path.open("rb") as file:
            while True:
                chunk = file.read(CHUNK_BYTES)
                await self.call("store", name, chunk, seconds=START_PATIENCE_S)
                if len(chunk) < CHUNK_BYTES:
                    return

    def relay(self, hear: Callable[["Link", Up], None]) -> None:
        self._start(self._pull(hear))
        self._start(self._push())

    def outgoing(self) -> Down:
        """What will go to the node next, to be added to."""
        self._has_down.set()
        return self._down

    async def begin(self, stage: int, is_capped: bool, leases: Down) -> NodeClock | None:
        if self._is_lost:
            return None
        try:
            # No lease of the last stage may arrive after this.
            async with self._pushing:
                self._down = Down(self._down.data)
                await self.call("begin", stage, is_capped, leases)
            round_trip, offset = min([await self._ping() for _ in range(_PINGS)])
        except NodeError as error:
            self._lose(error)
            return None
        return NodeClock(self.address, offset, (round_trip + 1) // 2)

    async def _ping(self) -> tuple[int, int]:
        before = time.monotonic_ns()
        there = await self.call("now")
        after = time.monotonic_ns()
        return after - before, there - (before + after) // 2

    async def _read(self, number: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(CHUNK_BYTES):
                self.outgoing().data.setdefault(number, bytearray()).extend(data)

    async def _push(self) -> None:
        while await self._has_down.wait():
            async with self._pushing:
                self._has_down.clear()
                down, self._down = self._down, Down()
                await self.call("push", down)

    async def _pull(self, hear: Callable[["Link", Up], None]) -> None:
        while self._writers:
            up: Up = await self.call("pull")
            hear(self, up)
            for number, data in up.data.items():
                if (writer := self._writers.get(number)) and not writer.is_closing():
                    writer.write(data)
                    with contextlib.suppress(OSError):
                        await writer.drain()
            for gone in up.deaths:
                self._bury(gone.worker, f"{gone.how} (on node {self.address})")

    def _start(self, work: Coroutine[None, None, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except NodeError as error:
                self._lose(error)

        self._tasks.append(asyncio.create_task(guarded()))

    def _lose(self, error: NodeError) -> None:
        self._is_lost = True
        for number in list(self._writers):
            self._bury(number, f"was lost with node {self.address} ({error.cause})")

    def _bury(self, number: int, how: str) -> None:
        if writer := self._writers.pop(number, None):
            self._tell(Gone(number, how))
            writer.close()
