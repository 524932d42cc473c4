"""Undo a Content-Encoding as the bytes arrive."""

import zlib
from collections.abc import Iterator
from contextlib import suppress

from tokenrig.wire import limits
from tokenrig.wire.failure import ReplyError


class Inflater:
    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._zlib: zlib._Decompress | None = None
        self._head = b""
        self._allowance = limits.FREE_INFLATED_BYTES

    @property
    def ended(self) -> bool:
        """Whether the bytes so far stop at the end of a compressed stream."""
        return self._zlib is None and not self._head

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the plain bytes in small steps, so that the caller's limits apply in between."""
        if self._encoding not in ("gzip", "x-gzip", "deflate"):
            raise ReplyError("bad_event", f"the body has an unsupported Content-Encoding: {self._encoding}")
        self._allowance += limits.MAX_INFLATE_RATIO * len(data)
        data, self._head = self._head + data, b""
        while True:
            if self._zlib is None:
                if len(data) < 2:
                    self._head = data
                    return
                self._zlib = zlib.decompressobj(self._window_bits(data))
            before = self._zlib.copy()
            try:
                plain = self._zlib.decompress(data, limits.INFLATE_STEP_BYTES)
            except zlib.error as error:
                if plain := _up_to_the_fault(before, data):
                    yield plain
                raise ReplyError("bad_event", f"the {self._encoding} body is corrupt: {error}") from None
            self._allowance -= len(plain) + limits.INFLATED_LINE_BYTES * (plain.count(b"\n") + plain.count(b"\r"))
            if self._allowance < 0:
                raise ReplyError("too_large", "the compressed body inflates far beyond any real reply")
            if plain:
                yield plain
            if self._zlib.eof:  # another gzip member may follow
                data, self._zlib = self._zlib.unused_data, None
            else:
                data = self._zlib.unconsumed_tail
                if not data and len(plain) < limits.INFLATE_STEP_BYTES:
                    return

    def _window_bits(self, head: bytes) -> int:
        if self._encoding != "deflate":
            return 16 + zlib.MAX_WBITS
        # Servers send "deflate" both with and without its zlib wrapper.
        wrapped = head[0] & 0x0F == 8 and int.from_bytes(head[:2]) % 31 == 0
        return zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS


def _up_to_the_fault(stream: "zlib._Decompress", data: bytes) -> bytes:
    """zlib drops the output of a call that fails, and what a reply holds must not depend on where reads end."""
    plain = bytearray()
    with suppress(zlib.error):
        plain += stream.decompress(b"")
        for at in range(len(data)):
            plain += stream.decompress(data[at : at + 1])
    return bytes(plain)
