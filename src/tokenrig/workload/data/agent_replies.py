"""Finds recorded outputs in later inputs, so that live replies can take their place."""

from collections.abc import Hashable

from msgspec.structs import replace

from tokenrig.workload.conversation import Message, Part, ReplyTo
from tokenrig.workload.data.agent_messages import text_of, tool_calls_of

# A shorter text, such as "Yes", may well be there by chance, unless it follows the very prompt that it answered.
FEWEST_CHARACTERS = 20


class Replies:
    def __init__(self) -> None:
        self._texts: dict[int, str] = {}
        self._said: dict[Hashable, list[int]] = {}  # the calls that gave an output
        self._answered: dict[tuple[int, Hashable], list[int]] = {}  # the same, by prompt and output
        # Text keeps its first reading. Otherwise a later output that quotes it would change a shared prefix.
        self._read: dict[str, tuple[Part, ...]] = {}

    def add(self, call: int, prompt: list[Message], output: Message) -> None:
        text, identity = text_of(output).strip(), _identity(output)
        self._answered.setdefault((_prefixes(prompt)[-1], identity), []).append(call)
        if len(text) >= FEWEST_CHARACTERS:
            self._texts[call] = text
        if len(text) >= FEWEST_CHARACTERS or tool_calls_of(output):
            self._said.setdefault(identity, []).append(call)

    def link(self, prompt: list[Message], ended: set[int]) -> tuple[tuple[Message | ReplyTo, ...], set[int]]:
        """The prompt with slots for the replies of calls that had ended, and those calls."""
        linked: list[Message | ReplyTo] = []
        for message, prefix in zip(prompt, _prefixes(prompt), strict=False):
            if (call := self._author(message, prefix, ended)) is not None:
                linked.append(ReplyTo(call, tool_calls_of(message)))
            else:
                parts = [piece for part in message.parts for piece in self._pieces(part, ended)]
                linked.append(replace(message, parts=tuple(parts)))
        parts = [part for item in linked for part in (item.parts if isinstance(item, Message) else (item,))]
        return tuple(linked), {part.call for part in parts if isinstance(part, ReplyTo)}

    def _author(self, message: Message, prefix: int, ended: set[int]) -> int | None:
        if message.role != "assistant":
            return None
        identity = _identity(message)
        for calls in (self._answered.get((prefix, identity), []), self._said.get(identity, [])):
            for call in reversed(calls):
                if call in ended:
                    return call
        return None

    def _pieces(self, part: Part, ended: set[int]) -> tuple[Part, ...]:
        if not isinstance(part, str):
            return (part,)
        if part not in self._read:
            pieces: list[Part] = [part]
            quoted = [call for call, text in self._texts.items() if call in ended and text in part]
            for call in sorted(quoted, key=lambda call: (len(self._texts[call]), call), reverse=True):
                pieces = [new for piece in pieces for new in _split(piece, self._texts[call], ReplyTo(call))]
            self._read[part] = tuple(pieces)
        return self._read[part]


def _split(piece: Part, text: str, slot: ReplyTo) -> list[Part]:
    if not isinstance(piece, str):
        return [piece]
    pieces: list[Part] = [new for between in piece.split(text) for new in (slot, between) if new]
    return pieces[1:]


def _identity(message: Message) -> Hashable:
    """Arguments are left out, because recorders spell the same JSON in different ways."""
    calls = tuple((call["id"], call["function"]["name"]) for call in tool_calls_of(message))
    return calls or text_of(message).strip()


def _prefixes(prompt: list[Message]) -> list[int]:
    """A hash for each number of leading messages, from none to all."""
    hashes = [0]
    for message in prompt:
        hashes.append(hash((hashes[-1], message.role, _identity(message))))
    return hashes
