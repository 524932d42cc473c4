"""Builders shared by the decoder's tests."""

import json

from tokenrig.wire.apis import APIS
from tokenrig.wire.reply import ReplyDecoder

DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, usage=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}], usage=usage)


STOP = delta("stop")


def decoder(api="chat", *, stream=True, status=200, content_type=None, encoding=""):
    if content_type is None:
        content_type = "text/event-stream" if stream else "application/json"
    api = APIS[api] if isinstance(api, str) else api
    return ReplyDecoder(api, stream=stream, status=status, content_type=content_type, content_encoding=encoding)


def decode(*pieces, stamps=None, errors=None, broken=None, **options):
    """Decode one reply. Unless stamps are given, read k arrives at time k."""
    reader = decoder(**options)
    reader.feed(list(pieces), stamps or list(range(len(pieces))), errors or {})
    return reader.finish(10**9, broken)


def cut(data, size):
    return [data[k : k + size] for k in range(0, len(data), size)]


def outcome(reply):
    """Everything that must not depend on how the bytes were cut."""
    names = "text reasoning tool_calls input_tokens output_tokens cached_tokens reasoning_tokens finish_reason model"
    return {"events": len(reply.event_ns)} | {n: getattr(reply, n) for n in [*names.split(), "extras", "failure"]}
