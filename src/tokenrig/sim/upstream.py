"""The proxy's connections to one worker."""

import asyncio
from collections.abc import AsyncGenerator
from urllib.parse import urlsplit

import httptools

from tokenrig.errors import TokenrigError
from tokenrig.sim.connection import ApiError, Request

_PASSED_ON = (b"authorization", b"x-api-key", b"x-sim-fault")


class UpstreamError(ApiError):
    """A worker could not be reached, or its reply broke off."""


class Response:
    """Filled in by httptools."""

    def __init__(self) -> None:
        self.status = 0
        self.content_type = "application/json"
        self.pieces: list[bytes] = []
        self.begun = self.ended = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self.content_type = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.begun = True

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)

    def on_message_complete(self) -> None:
        self.ended = True


class Upstream:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname, parts.port or 80
            if parts.scheme != "http" or not self._host:
                raise ValueError
        except ValueError:
            raise TokenrigError("give each worker as http://HOST:PORT") from None
        self._name = parts.netloc.rpartition("@")[2]
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def ask(self, request: Request, body: bytes, response: Response) -> AsyncGenerator[bytes]:
        """Send the request with this body, and yield what each read brings of the reply's, from its head onwards."""
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        headers |= {b"host": self._name.encode(), b"content-type": b"application/json"}
        lines = b"".join(b"%b: %b\r\n" % pair for pair in headers.items())
        head = b"%b %b HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n" % (request.method, request.target, lines, len(body))
        parser, writer = httptools.HttpResponseParser(response), None
        try:
            reader, writer = await self._connection()
            writer.write(head + body)
            while not response.ended:
                if not (data := await reader.read(1 << 18)):
                    raise ConnectionError("it closed the connection")
                parser.feed_data(data)
                if response.begun:
                    response.status, pieces, response.pieces = parser.get_status_code(), response.pieces, []
                    yield b"".join(pieces)
            self._idle.append((reader, writer))
            writer = None
        except (OSError, httptools.HttpParserError) as error:
            raise UpstreamError(502, f"The worker at {self._name} failed: {error}") from None
        finally:
            if writer:
                writer.close()

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while self._idle:
            reader, writer = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        return await asyncio.open_connection(self._host, self._port)
