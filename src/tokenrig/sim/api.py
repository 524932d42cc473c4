"""What an API must provide: a parser that gives an `Ask`, and a `Writer` for its reply."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, TypeVar

import msgspec

from tokenrig.sim.connection import ApiError
from tokenrig.sim.handoff import Params

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=1)]
JSON_FORMATS = ("json_object", "json_schema")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class WholeWriter(Protocol):
    def whole(self, text: str, reason: str, usage: Usage | None) -> bytes:
        """The body of a reply that is not streamed."""


class Writer(WholeWriter, Protocol):
    """Spells one reply. Events are whole SSE events; `reason` is "length" or "stop"."""

    def opening(self) -> list[bytes]: ...

    def delta(self, text: str) -> bytes: ...

    def closing(self, text: str, reason: str, usage: Usage | None) -> list[bytes]:
        """The last text and all that follows it, except the end marker."""

    def end_marker(self) -> bytes: ...

    def error(self, error: ApiError) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Ask:
    model: str | None
    tokens: Sequence[Hashable]
    prompt_text: str
    max_tokens: int | None
    stream: bool
    writer: WholeWriter  # a Writer, if `stream` is set
    echo: bool = False
    as_json: bool = False  # the output must be a JSON object
    pooled: bool = False  # the prompt is only read
    greedy: bool = False  # at temperature 0, equal prompts get equal replies
    transfer: Params | None = None


def forced_tool(offered: list[Any], named: str | None, required: bool) -> str | None:
    """The tool that the reply must call, if any."""
    tool = named or (offered[0] if required and offered else None)
    if (named or required) and not (isinstance(tool, str) and tool in offered):
        raise ApiError(400, "`tool_choice` needs a matching entry in `tools`.", "tool_choice")
    return tool


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def decode(body: bytearray, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"Invalid request body: {error}") from None
