"""Loopback servers on raw sockets: one that follows a script, and a proxy."""

import contextlib
import itertools
import json
import select
import socket
import threading
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

SSE = "Content-Type: text/event-stream"
CHUNKED = "Transfer-Encoding: chunked"
DONE = b"data: [DONE]\n\n"


def head(*headers, status=200):
    return "\r\n".join([f"HTTP/1.1 {status} Scripted", *headers, "", ""]).encode()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "text": text, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


def json_response(value, status=200):
    body = json.dumps(value).encode()
    return head("Content-Type: application/json", f"Content-Length: {len(body)}", status=status) + body


STREAM_HEAD = head(SSE, CHUNKED)
STREAM_END = chunk(event("", "length") + DONE) + chunk(b"")


@dataclass
class Call:
    sock: socket.socket
    connection: int
    line: str
    headers: dict
    body: dict
    number: int | None = None  # among the measured requests; None for a probe

    @property
    def prompt(self):
        return self.body.get("prompt") or self.body["messages"][-1]["content"]

    @property
    def tokens(self):
        return self.body["max_tokens"]

    @property
    def usage(self):
        return {"prompt_tokens": len(self.prompt.split()), "completion_tokens": self.tokens}

    def events(self):
        usage = b"data: %b\n\n" % json.dumps({"choices": [], "usage": self.usage}).encode()
        return [event(" word")] * self.tokens + [event("", "length"), usage, DONE]

    def send(self, data):
        self.sock.sendall(data)

    def close(self):
        self.sock.shutdown(socket.SHUT_WR)


def answer(call, *headers):
    """The proper reply."""
    if call.body.get("stream"):
        call.send(head(SSE, CHUNKED, *headers) + b"".join(map(chunk, call.events())) + chunk(b""))
    else:
        text = " word" * call.tokens
        choice = {"index": 0, "message": {"content": text}, "text": text, "finish_reason": "length"}
        call.send(json_response({"choices": [choice], "usage": call.usage}))


def after(seconds):
    def script(call):
        time.sleep(seconds)
        answer(call)

    return script


def read_head(file):
    line = file.readline().decode("latin-1").strip()
    pairs = (text.decode("latin-1").partition(":") for text in iter(lambda: file.readline().strip(), b""))
    return line, {name.lower(): value.strip() for name, _, value in pairs}


class _Listener:
    def __init__(self, host="127.0.0.1", scheme="http"):
        self._door = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = self._door.getsockname()
        self.authority = f"[{host}]:{self.address[1]}" if ":" in host else f"{host}:{self.address[1]}"
        self.url = f"{scheme}://{self.authority}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._door.shutdown(socket.SHUT_RDWR)
        self._door.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            for number in itertools.count():
                threading.Thread(target=self._attend, args=(self._door.accept()[0], number), daemon=True).start()

    def _attend(self, sock, number):
        with contextlib.suppress(OSError), sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.converse(sock, number)


class Scripted(_Listener):
    """Answers probes properly, and hands each measured request (over two tokens) to `script`."""

    def __init__(self, script=answer, *, host="127.0.0.1", tls=None, largest_body=None):
        super().__init__(host, "https" if tls else "http")
        self.calls = []
        self._script, self._tls, self._largest_body = script, tls, largest_body
        self._lock = threading.Lock()

    def converse(self, sock, number):
        with self._tls.wrap_socket(sock, server_side=True) if self._tls else sock as sock, sock.makefile("rb") as file:
            while (request := read_head(file))[0]:
                line, headers = request
                size = int(headers.get("content-length", 0))
                if self._largest_body and size > self._largest_body:
                    sock.sendall(json_response({"error": {"message": "body too large"}}, 413))
                    return
                if line.startswith("GET"):
                    sock.sendall(json_response({"data": [{"id": "scripted"}]}))
                else:
                    self._answer(Call(sock, number, line, headers, json.loads(file.read(size))))

    def _answer(self, call):
        if call.tokens <= 2:
            answer(call)
            return
        with self._lock:
            call.number = len(self.calls)
            self.calls.append(call)
        self._script(call)


class Proxy(_Listener):
    """Forwards and tunnels, and keeps the head that began each connection."""

    def __init__(self):
        super().__init__()
        self.heads = []

    def converse(self, sock, _number):
        with sock.makefile("rb", buffering=0) as file:
            line, headers = read_head(file)
        if not line:
            return
        self.heads.append((line, headers))
        method, target, _ = line.split()
        port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
        with socket.create_connection(("127.0.0.1", port)) as server:
            if method == "CONNECT":
                sock.sendall(head())
            else:
                server.sendall("\r\n".join([line, *(f"{k}: {v}" for k, v in headers.items()), "", ""]).encode())
            other = {sock: server, server: sock}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)
