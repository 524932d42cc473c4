"""A round-robin router for prefill and decode workers that speak vLLM's `kv_transfer_params`."""

import argparse
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from functools import partial
from itertools import cycle
from typing import Any

from msgspec.json import encode

from tokenrig.errors import TokenrigError
from tokenrig.sim.api import decode
from tokenrig.sim.connection import LAST_CHUNK, ApiError, Connection, Request, chunk
from tokenrig.sim.handoff import Params
from tokenrig.sim.server import serve_with
from tokenrig.sim.upstream import Response, Upstream, UpstreamError


class Proxy:
    def __init__(self, prefill: list[Upstream], decode: list[Upstream]) -> None:
        self._workers = [*prefill, *decode]
        self._prefill, self._decode = cycle(prefill), cycle(decode)
        self._table: dict[tuple[bytes, bytes], Callable[[Request, Connection], Coroutine[Any, Any, None]]] = {
            (b"POST", b"/v1/chat/completions"): self._generate,
            (b"POST", b"/v1/completions"): self._generate,
            (b"GET", b"/v1/models"): partial(_relay, decode[0]),
            (b"POST", b"/tokenize"): partial(_relay, decode[0]),
            (b"GET", b"/health"): self._health,
            (b"POST", b"/reset_prefix_cache"): self._reset_prefix_cache,
        }

    def handle(self, request: Request, connection: Connection) -> None:
        route = self._table.get((request.method, request.target.partition(b"?")[0]))
        if not route:
            raise ApiError(404, "Not Found")
        connection.attend(route(request, connection))

    async def _generate(self, request: Request, connection: Connection) -> None:
        body = decode(request.body, dict[str, Any])
        first = {key: value for key, value in body.items() if key not in ("stream_options", "min_tokens")}
        first |= {"stream": False, "max_tokens": 1, "kv_transfer_params": Params(True, False)}
        if "max_completion_tokens" in first:
            first["max_completion_tokens"] = 1
        prefill, decoder = next(self._prefill), next(self._decode)
        status, reply = await _whole(prefill, request, encode(first))
        if status != 200:
            connection.respond(status, bytes(reply))
            return
        if params := decode(reply, dict[str, Any]).get("kv_transfer_params"):
            request.body = bytearray(encode(body | {"kv_transfer_params": params}))
        await _relay(decoder, request, connection)

    async def _health(self, request: Request, connection: Connection) -> None:
        statuses = {(await _whole(worker, request))[0] for worker in self._workers}
        connection.respond(200 if statuses == {200} else 503, b"")

    async def _reset_prefix_cache(self, request: Request, connection: Connection) -> None:
        replies = [decode((await _whole(worker, request))[1], dict[str, Any]) for worker in self._workers]
        connection.respond(200, encode({"success": all(reply.get("success") for reply in replies)}))


async def _whole(worker: Upstream, request: Request, body: bytes = b"") -> tuple[int, bytearray]:
    response, reply = Response(), bytearray()
    async for piece in worker.ask(request, body, response):
        reply += piece
    return response.status, reply


async def _relay(worker: Upstream, request: Request, connection: Connection) -> None:
    response, begun = Response(), False
    try:
        async with aclosing(worker.ask(request, bytes(request.body), response)) as pieces:
            async for piece in pieces:
                head = b"" if begun else connection.head(response.status, None, response.content_type)
                connection.write(head + (chunk(piece) if piece else b""))
                begun = True
    except UpstreamError:
        if not begun:
            raise
        connection.close()
    else:
        connection.write(LAST_CHUNK)
        connection.finish()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tokenrig.sim.proxy", description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    for role in ("--prefill", "--decode"):
        parser.add_argument(role, nargs="+", action="extend", required=True, metavar="URL")
    args = parser.parse_args()
    try:
        proxy = Proxy(list(map(Upstream, args.prefill)), list(map(Upstream, args.decode)))
        serve_with(lambda: proxy.handle, args.host, args.port)
    except TokenrigError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
