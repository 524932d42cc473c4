"""Conversations: small graphs of calls. A lone request is a conversation of one call."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(slots=True, frozen=True)
class Filler:
    """Synthetic text, written only when it is about to be sent. Equal keys give equal words."""

    key: str
    tokens: int


@dataclass(slots=True, frozen=True)
class Message:
    role: str
    parts: tuple[str | Filler, ...]


@dataclass(slots=True, frozen=True)
class ReplyTo:
    """Stands for the server's live answer to an earlier call of the same conversation."""

    call: int


@dataclass(slots=True)
class Call:
    messages: tuple[Message | ReplyTo, ...]
    input_tokens: int | None
    output_tokens: int | None
    after: tuple[int, ...] = ()  # earlier calls that must succeed first
    pause_s: float = 0.0  # from the end of the last of those, or from the conversation's start


Conversation = list[Call]


class Source(Protocol):
    """Builds any conversation from its number, so that the requests do not depend on who builds them."""

    @property
    def most_calls(self) -> int: ...

    def conversation(self, stage: int, index: int) -> Conversation: ...
