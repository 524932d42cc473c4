"""TLS through memory buffers, so that the socket is still read with its stamps."""

import ssl

_RECORD_SIZE = 1 << 15


class TlsLayer:
    __slots__ = ("_incoming", "_outgoing", "_tls", "ended", "established", "mid_record")

    def __init__(self, context: ssl.SSLContext, host: str, session: ssl.SSLSession | None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host, session=session)
        self.established = False
        self.ended = False
        self.mid_record = True  # the last bytes that came may have begun a record without ending it

    @property
    def session(self) -> ssl.SSLSession | None:
        return self._tls.session

    def shake_hands(self, received: bytes) -> bytes:
        """Take the next step, and return what to send."""
        self._incoming.write(received)
        try:
            self._tls.do_handshake()
            self.established = True
        except ssl.SSLWantReadError:
            pass
        return self._outgoing.read()

    def encrypt(self, plain: bytes) -> bytes:
        self._tls.write(plain)
        return self._outgoing.read()

    def decrypt(self, received: bytes) -> bytes:
        incoming = self._incoming
        incoming.write(received)
        # Asking for no more than can have come spares a large allocation for each token.
        most = _RECORD_SIZE if self.mid_record else len(received)
        plain, self.mid_record = b"", False
        try:
            while incoming.pending and not self.ended:
                record = self._tls.read(most)
                self.ended = not record
                plain += record
        except ssl.SSLWantReadError:
            self.mid_record = True
        return plain
