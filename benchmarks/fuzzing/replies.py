"""Decoding a reply never raises, and its result does not depend on how the bytes were cut."""

import gzip
import json
import random
import re
import zlib

from wire import test_other_apis as others
from wire.decoding import DONE, STOP, decode, delta, outcome
from wire.test_captures import CAPTURES, Capture

from fuzzing.material import in_tests
from tokenrig.wire.apis import APIS

PARSERS = ["wire/*.py"]
_APIS = list(APIS)
_TYPES = [None, "text/event-stream", "application/json", "text/html"]
_PACKINGS = [("", bytes)] * 4 + [
    ("gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("gzip", bytes),
    ("deflate", bytes),
]


def run(options, payload):
    api, (encoding, pack) = _APIS[options[0] % len(_APIS)], _PACKINGS[options[2] % len(_PACKINGS)]
    settings = {
        "api": api,
        "stream": APIS[api].generates and not options[1] & 1,
        "status": 500 if options[1] & 2 else 200,
        "content_type": _TYPES[options[1] >> 2 & 3],
        "broken": "the connection was reset" if options[1] & 16 else None,
        "encoding": encoding,
    }
    body = pack(payload)
    cuts = sorted(random.Random(options[3]).choices(range(len(body) + 1), k=1 + options[3] % 32))
    anywhere = [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]
    whole = outcome(decode(body, **settings))
    by_event = outcome(decode(*re.split(rb"(?<=\n\n)", body), **settings))
    assert by_event == whole, (by_event, whole)
    by_chance = outcome(decode(*anywhere, **settings))
    assert by_chance == whole, (by_chance, whole)


def _seed(api, stream, body, packing=0):
    return bytes([_APIS.index(api), not stream, packing, 7]) + body


def seeds():
    for capture in map(Capture, CAPTURES):
        yield _seed(capture.options["api"], capture.stream, capture.body)
    for api, events in others.STREAMS.items():
        yield _seed(api, True, b"".join(events))
        yield _seed(api, False, json.dumps(others.WHOLES[api]).encode())
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
    chat = delta(reasoning_content="h") * 6 + delta(content="é") * 8 + delta(tool_calls=[call]) + STOP + DONE
    yield from (_seed("chat", True, chat, packing) for packing in (0, 4, 5))
    yield _seed("chat", True, gzip.compress(chat, mtime=0), 6)
    yield _seed("embeddings", False, b'{"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 3}}')
    yield _seed("rerank", False, b'{"results": [{"index": 0, "relevance_score": 0.5}], "usage": {"total_tokens": 3}}')
    for value in in_tests("wire/test_reply.py"):
        if isinstance(value, bytes):
            yield _seed("chat", True, value)
