"""Following one connection's HTTP framing, and holding each read's body bytes with its stamp until they are decoded."""

from httptools import HttpResponseParser

MAX_HEAD_BYTES = 256 * 1024
_KEPT_HEADERS = {b"content-type", b"content-encoding", b"transfer-encoding", b"content-length", b"keep-alive"}


class Framing:
    """`pieces[k]` is the body of one read, `stamps[k]` its arrival, and `errors[k]` its bound if it is not exact."""

    __slots__ = (
        "_parser",
        "chunked",
        "complete",
        "errors",
        "feed",
        "flowing",
        "headers",
        "on_body",
        "pieces",
        "reusable",
        "stamps",
        "status",
    )

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.stamps: list[bytes] = []
        self.errors: dict[int, int] = {}
        # httptools calls this for every token, so it is a C function rather than a method of ours.
        self.on_body = self.pieces.append
        self._parser = HttpResponseParser(self)  # type: ignore[arg-type, unused-ignore]
        self.feed = self._parser.feed_data
        self.expect_response()

    def expect_response(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.chunked = self.complete = self.reusable = False
        self.flowing = False  # whether the loop's fast path may read on; the connection turns it on

    @property
    def ends_at_close(self) -> bool:
        return bool(self.status) and not self.chunked and b"content-length" not in self.headers

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def close(self) -> None:
        # The parser points back here, and the cycle collector is kept short during a stage.
        self.flowing = False
        del self._parser, self.feed

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _KEPT_HEADERS:
            self.headers[name] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status < 200:
            self.status = status or 999
            self.chunked = b"chunked" in self.headers.get(b"transfer-encoding", b"").lower()

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self.flowing = False
            self.reusable = self._parser.should_keep_alive()
