"""Why a request failed, in the server's own words where it gave any."""

import html
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenrig.wire.limits import MAX_ERROR_BODY_BYTES, MAX_MESSAGE_CHARS

_MARKUP = re.compile(r"<(script|style)\b.*?(?:</\1\s*>|\Z)|<[^<>]*>", re.DOTALL | re.IGNORECASE)
_MESSAGE_KEYS = ("error", "message", "detail", "msg")


@dataclass(frozen=True, slots=True)
class Failure:
    kind: str
    message: str


class ReplyError(Exception):
    """Stops the decoding of one reply. It never leaves this package."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(kind, one_line(message))


def one_line(text: str) -> str:
    """A short message with no line ends or control characters."""
    if len(text) <= MAX_MESSAGE_CHARS and " " not in text and text.isprintable():
        return text  # every reply's model and finish reason come through here
    text = " ".join(text[:MAX_ERROR_BODY_BYTES].split())
    if len(text) > MAX_MESSAGE_CHARS:
        text = text[: MAX_MESSAGE_CHARS - 3] + "..."
    return "".join(char if char.isprintable() else "\ufffd" for char in text)


def server_message(body: bytes) -> str:
    """The message in an error body, which may be JSON, HTML or plain text."""
    text = body[:MAX_ERROR_BODY_BYTES].decode("utf-8-sig", "replace").strip()
    if text.startswith("<"):
        return one_line(html.unescape(_MARKUP.sub(" ", re.sub(r"&#\d{8,}", " ", text))))
    try:
        return one_line(_find_message(msgspec.json.decode(text.removeprefix("data:"))) or text)
    except (msgspec.DecodeError, RecursionError):
        return one_line(text)


def _find_message(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "; ".join(filter(None, map(_find_message, value)))
    if isinstance(value, dict):
        # A string under "error" is often only the status's name, so a "message" beside it comes first.
        keys = _MESSAGE_KEYS if isinstance(value.get("error"), dict) else ("message", *_MESSAGE_KEYS)
        key = next((key for key in keys if value.get(key)), None)
        message = _find_message(value[key]) if key else ""
        if message and isinstance(place := value.get("loc"), list):  # FastAPI names the rejected field here
            return f"{'.'.join(map(str, place))}: {message}"
        return message
    return ""
