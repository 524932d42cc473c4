"""The batch path must be invisible."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wire.decoding import DONE, STOP, cut, decode, decoder, delta, event, outcome

from tokenrig.wire.apis import APIS

PLAIN = [
    ("chat", delta(content=" é")),
    ("chat", delta(reasoning_content="Hm")),
    ("completions", event(choices=[{"text": " a", "finish_reason": None}])),
]
TEXT = b'{"choices":[{"delta":{"content":"x"}}]}'
ODD = [
    *(piece for _, piece in PLAIN),
    *(b"", b"\n", b"\r", b": ping\n\n", b"event: error\n", b"data: {\n", b"data: {}\n\n", DONE, STOP),
    b"data: " + TEXT + TEXT + b"\n\n",
    b"data: " + TEXT + b"\n" + TEXT + b"\n\n",
    b"data: " + TEXT.replace(b":[", b":\r[") + b"\n\n",
    b"data: " + TEXT.replace(b":[", b":\n[") + b"\n\n",
    b"data: " + TEXT.replace(b"x", b"\xff") + b"\n\n",
    b"datx: " + TEXT + b"\n\n",
    b"data: " + TEXT + b"\n ",
    b"data: " + TEXT[:-2] + b"\n\n",
    PLAIN[0][1] * 2,
]
DELTA_FIELDS = {name: ["", "z", None] for name in ("content", "reasoning", "reasoning_content", "refusal")} | {
    "tool_calls": [[], [{"id": "a"}]]
}
CHOICE_FIELDS = {
    "text": ["", "t"],
    "finish_reason": ["", "stop", "abort"],
    "message": [{"content": "m"}, 1],
    "avg_decoded_tokens_per_iter": [None, 2],
}
EVENT_FIELDS = {
    "usage": [None, {"completion_tokens": 3}],
    "timings": [{"a": 1}],
    "error": [None, "died"],
    "model": ["m", 1],
    "object": ["error"],
}


def near_misses():
    """Plain events with one field changed or added."""
    for choice in ({"delta": {"content": "a"}}, {"delta": {"reasoning": "a"}}, {"text": "a"}):
        yield event(choices=[choice, choice])
        for name, values in DELTA_FIELDS.items():
            yield from (event(choices=[choice | {"delta": choice.get("delta", {}) | {name: v}}]) for v in values)
        for name, values in CHOICE_FIELDS.items():
            yield from (event(choices=[choice | {name: value}]) for value in values)
        for name, values in EVENT_FIELDS.items():
            yield from (event(choices=[choice], **{name: value}) for value in values)


UNUSUAL = [*ODD, *near_misses()]


def check_paths_agree(api, pieces, batch, inexact):
    results = []
    for dialect in (APIS[api], dataclasses.replace(APIS[api], read_plain_text=None, read_plain_reasoning=None)):
        reader = decoder(dialect)
        for ks in cut(range(len(pieces)), batch):
            reader.feed([pieces[k] for k in ks], list(ks), {k - ks[0]: k + 1 for k in ks if k in inexact})
        reply = reader.finish(999)
        assert [reply.event_ns[place] + 1 for place in reply.error_events] == reply.error_ns
        results.append((outcome(reply), reply.event_ns, reply.first_error_ns, reply.error_ns, reply.first_answer_ns))
    assert results[0] == results[1]


@pytest.mark.parametrize(("api", "plain"), PLAIN)
def test_paths_agree_on_each_unusual_piece(api, plain):
    for piece in UNUSUAL:
        for before in (4, 7):
            check_paths_agree(api, [*[plain] * before, piece, *[plain] * 8], 8, {0, 3, 9})


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.sampled_from(PLAIN),
    st.lists(st.tuples(st.integers(0, 12), st.sampled_from(UNUSUAL) | st.binary(max_size=12)), max_size=6),
    st.integers(1, 40),
    st.sets(st.integers(0, 60)),
)
def test_paths_agree_on_any_mix(kind, runs, batch, inexact):
    api, plain = kind
    check_paths_agree(api, [piece for count, odd in runs for piece in [*[plain] * count, odd]], batch, inexact)


@pytest.mark.parametrize(("api", "plain"), PLAIN)
def test_plain_events_take_the_batch_path(api, plain):
    singly = []
    counting = dataclasses.replace(APIS[api], read=lambda data: singly.append(data) or APIS[api].read(data))
    reply = decode(*[plain] * 100, STOP + DONE, api=counting)
    assert (len(reply.event_ns), len(singly)) == (100, 3)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(UNUSUAL) | st.binary(max_size=12), max_size=8), st.integers(1, 50), st.booleans())
def test_any_bytes_give_one_outcome_however_they_are_cut(pieces, size, stream):
    assert outcome(decode(*pieces, stream=stream)) == outcome(decode(*cut(b"".join(pieces), size), stream=stream))
