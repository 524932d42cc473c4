"""What a generation API must provide: a parser that gives an `Ask`, and a `Writer` for its reply."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

from tokenrig.sim.connection import ApiError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Writer(Protocol):
    """Spells one reply. Events are whole SSE events; `reason` is "length" or "stop"."""

    def opening(self) -> list[bytes]: ...

    def delta(self, text: str) -> bytes: ...

    def closing(self, text: str, reason: str, usage: Usage | None) -> list[bytes]:
        """The last text and all that follows it, except the end marker."""

    def end_marker(self) -> bytes: ...

    def error(self, error: ApiError) -> bytes: ...

    def whole(self, text: str, reason: str, usage: Usage | None) -> bytes:
        """The body of a reply that is not streamed."""


@dataclass(frozen=True, slots=True)
class Ask:
    model: str | None
    tokens: Sequence[Hashable]
    prompt_text: str
    max_tokens: int | None
    stream: bool
    echo: bool
    writer: Writer


def decode(body: bytearray, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"Invalid request body: {error}") from None
