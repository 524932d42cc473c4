"""Items as msgpack, for the files that hold them while they are sorted and sent."""

import math
import re
from typing import Any

import msgspec
from msgspec.structs import astuple

from tokenrig.workload.conversation import Filler, Message, ReplyTo
from tokenrig.workload.data.cells import BadRow
from tokenrig.workload.data.rows import Item, Turn

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
# How every NaN and infinity begins in msgpack. Other values seldom match, which spares most rows a search.
_MAYBE_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")


def pack(item: Item) -> bytes:
    # Each call of a long trace repeats the fillers of those before it, so they are written once and then numbered.
    numbers: dict[Filler, int] = {}
    turns = [([_flat(message, numbers) for message in turn.messages], *astuple(turn)[1:]) for turn in item.turns]
    fillers = [(filler.key, filler.tokens) for filler in numbers]
    try:
        packed = _encode((fillers, turns, item.time, item.session, item.place.encode(errors="replace").decode()))
    except (OverflowError, TypeError, UnicodeError) as error:
        raise BadRow(f"holds a value that cannot be sent ({error}); change it") from None
    if _MAYBE_NOT_FINITE.search(packed) and not _all_finite(turns):
        raise BadRow("holds NaN or an infinity, which JSON cannot carry to the server; write a number, or remove it")
    return packed


def unpack(packed: bytes, scope: str = "") -> Item:
    """`scope` goes in front of every Filler's key."""
    written, turns, *rest = _decode(packed)
    fillers = [Filler(scope + key, tokens) for key, tokens in written]
    return Item([Turn(tuple([_whole(flat, fillers) for flat in turn[0]]), *turn[1:]) for turn in turns], *rest)


def _all_finite(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_all_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _flat(part: Any, numbers: dict[Filler, int]) -> Any:
    if isinstance(part, Message):
        return "message", part.role, [_flat(inner, numbers) for inner in part.parts], part.fields, part.joint
    if isinstance(part, Filler):
        return numbers.setdefault(part, len(numbers))
    return ("reply", part.call, part.tool_calls) if isinstance(part, ReplyTo) else part


def _whole(flat: Any, fillers: list[Filler]) -> Any:
    if type(flat) is not list:
        return flat
    if flat[0] == "message":
        parts = [fillers[inner] if type(inner) is int else _whole(inner, fillers) for inner in flat[2]]
        return Message(flat[1], tuple(parts), flat[3], flat[4])
    return ReplyTo(flat[1], tuple(flat[2]))
