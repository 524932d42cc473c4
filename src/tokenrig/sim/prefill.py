"""The prefill role: keeping each prompt's KV cache until a decode worker has read it."""

import asyncio
import uuid
from collections.abc import Hashable, Sequence

from msgspec.json import encode

from tokenrig.sim.api import decode
from tokenrig.sim.connection import ApiError, Connection, Request
from tokenrig.sim.faults import TRANSFER_KINDS, FaultPicker
from tokenrig.sim.handoff import Handshake, Params, Pool, kv_bytes
from tokenrig.sim.kvcache import BLOCK_TOKENS
from tokenrig.sim.metrics import Metrics
from tokenrig.sim.settings import SimSettings


class Prefill:
    def __init__(self, settings: SimSettings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._lease_s = settings.kv_lease_ms / 1000
        self._pool = Pool(settings)
        self._id = uuid.uuid4().hex
        self._faults = FaultPicker(settings.faults, TRANSFER_KINDS)
        self._free = list(reversed(range(self._pool.blocks)))
        self._leases: dict[str, tuple[list[int], asyncio.TimerHandle]] = {}

    def offer(self, tokens: Sequence[Hashable], request: Request, connection: Connection) -> Params | None:
        """Store a computed prompt's cache, and say where it can be read."""
        fault = self._faults.pick(request.headers.get(b"x-sim-fault"), is_probe=False)
        if fault:
            self._metrics.faults[fault] += 1
        if fault == "skip_transfer":
            return None
        self._free_the_read()
        pool, count = self._pool, -(-len(tokens) // BLOCK_TOKENS)
        if count > len(self._free):
            raise ApiError(503, "There is no room for this KV cache; lower kv_bytes_per_token or the load.")
        blocks = sorted(self._free.pop() for _ in range(count))
        data = memoryview(kv_bytes(tokens, count * pool.block_bytes))
        for start, length in pool.spans(blocks):
            pool.memory[start : start + length], data = data[:length], data[length:]
        if fault == "corrupt_transfer":
            pool.memory[blocks[count // 2] * pool.block_bytes] ^= 1
        lease = uuid.uuid4().hex
        self._leases[lease] = blocks, asyncio.get_running_loop().call_later(self._lease_s, self._expire, lease)
        return Params(False, True, self._id, lease, [blocks], *connection.local_address())

    def handshake(self, request: Request, connection: Connection) -> None:
        pool = self._pool
        metadata = pool.agent.metadata() if pool.agent else None
        connection.respond(200, encode(Handshake(self._id, pool.block_bytes, pool.blocks, pool.address, metadata)))

    def read(self, request: Request, connection: Connection) -> None:
        """The way without NIXL."""
        lease, pool = decode(request.body, str), self._pool
        if lease not in self._leases:
            raise ApiError(404, "That KV cache has been read, or its lease has ended.")
        data = b"".join(pool.memory[start : start + length] for start, length in pool.spans(self._leases[lease][0]))
        self._release(lease)
        connection.respond(200, data, "application/octet-stream")

    def _free_the_read(self) -> None:
        for notice in self._pool.agent.notices() if self._pool.agent else ():
            self._release(notice.decode(errors="replace"))

    def _expire(self, lease: str) -> None:
        self._free_the_read()
        self._metrics.expired_leases += lease in self._leases
        self._release(lease)

    def _release(self, lease: str) -> None:
        if held := self._leases.pop(lease, None):
            self._free += reversed(held[0])
            held[1].cancel()
