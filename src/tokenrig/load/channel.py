"""Messages over a socket between our own processes. It never blocks unless asked to wait."""

import pickle
import select
import socket
import struct

_LENGTH = struct.Struct("Q")


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.closed = False  # by the other side
        self._incoming, self._outgoing = bytearray(), bytearray()

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outgoing += _LENGTH.pack(len(data))
        self.send_bytes(data)

    def send_bytes(self, data: bytes | bytearray) -> None:
        self._outgoing += data
        self.flush()

    def drain(self) -> None:
        while self.backlog:
            wait_for_any([self], 0.01)

    def flush(self) -> None:
        try:
            del self._outgoing[: self.sock.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()

    def receive(self) -> object | None:
        """The next whole message, if one has come."""
        while True:
            if len(self._incoming) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
                if len(self._incoming) >= end:
                    message: object = pickle.loads(self._incoming[_LENGTH.size : end])
                    del self._incoming[:end]
                    return message
            if not (data := self.receive_bytes(1 << 16)):
                return None
            self._incoming += data

    def receive_bytes(self, most: int) -> bytes:
        try:
            data = self.sock.recv(most)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        self.closed = not data
        return data


def wait_for_any(channels: list[Channel], seconds: float | None) -> None:
    """Sleep until one has something to read, sending what they still hold meanwhile."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel.sock, select.POLLIN | select.POLLOUT * bool(channel.backlog))
    poller.poll(None if seconds is None else seconds * 1000)
    for channel in channels:
        if channel.backlog:
            channel.flush()
