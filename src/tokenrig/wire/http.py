"""The HTTP/1.1 heads that tokenrig sends. Responses are framed by httptools."""

from collections.abc import Mapping


def request_head(target: str, headers: Mapping[str, str]) -> bytes:
    """A POST's head, open-ended: `frame` completes it for each request."""
    return f"POST {target} HTTP/1.1\r\n".encode() + header_lines(headers)


def header_lines(headers: Mapping[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


def frame(head: bytes, body: bytes) -> bytes:
    return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)


def tunnel_request(authority: str, headers: Mapping[str, str]) -> bytes:
    return f"CONNECT {authority} HTTP/1.1\r\n".encode() + header_lines({"Host": authority, **headers}) + b"\r\n"
