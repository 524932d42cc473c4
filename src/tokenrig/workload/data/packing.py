"""Items as msgpack, for the files that hold them while they are sorted and sent."""

from typing import Any

import msgspec
from msgspec.structs import astuple

from tokenrig.workload.conversation import Filler, Message, ReplyTo
from tokenrig.workload.data.cells import BadRow
from tokenrig.workload.data.rows import Item, Turn

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode


def pack(item: Item) -> bytes:
    turns = [([_flat(message) for message in turn.messages], *astuple(turn)[1:]) for turn in item.turns]
    try:
        return _encode((turns, item.time, item.session, item.place.encode(errors="replace").decode()))
    except (OverflowError, TypeError, UnicodeError) as error:
        raise BadRow(f"holds a value that cannot be sent ({error}); change it") from None


def unpack(packed: bytes, scope: str = "") -> Item:
    """`scope` goes in front of every Filler's key."""
    turns, *rest = _decode(packed)
    return Item([Turn(tuple([_whole(flat, scope) for flat in turn[0]]), *turn[1:]) for turn in turns], *rest)


def _flat(part: Any) -> Any:
    if isinstance(part, Message):
        return "message", part.role, [_flat(inner) for inner in part.parts], part.fields, part.joint
    if isinstance(part, Filler):
        return "filler", part.key, part.tokens
    return ("reply", part.call, part.tool_calls) if isinstance(part, ReplyTo) else part


def _whole(flat: Any, scope: str) -> Any:
    if type(flat) is not list:
        return flat
    if flat[0] == "message":
        return Message(flat[1], tuple([_whole(inner, scope) for inner in flat[2]]), flat[3], flat[4])
    return Filler(scope + flat[1], flat[2]) if flat[0] == "filler" else ReplyTo(flat[1], tuple(flat[2]))
