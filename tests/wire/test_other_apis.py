"""Responses, Messages, embeddings and rerank."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wire.decoding import DONE, cut, decode, outcome

from tokenrig.wire.apis import APIS
from tokenrig.wire.request import BodyOptions, Request

OPTIONS = BodyOptions(True, False, False, "max_tokens")
SCHEMA = {"type": "object", "properties": {}}
FIELDS = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
}
PICTURE = "data:image/png;base64,QUJD"
TALK = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": [{"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": PICTURE}}]},
    {"role": "assistant", "tool_calls": [{"id": k, "function": {"name": "f", "arguments": '{"a":1}'}} for k in "xy"]},
    *({"role": "tool", "tool_call_id": k, "content": "ok"} for k in "xy"),
]


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def block(kind, **fields):
    return named("content_block_delta", index=1, delta={"type": kind, **fields})


USAGE = {"input_tokens": 30, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 20}}
SPLIT = {"input_tokens": 4, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 6, "output_tokens": 1}
CALL = {"type": "function_call", "call_id": "c", "name": "f"}
STREAMS = {
    "responses": [
        named("response.created", response={"model": "m", "status": "in_progress"}),
        *[named("response.reasoning_text.delta", delta="h")] * 5,
        *[named("response.output_text.delta", delta="é", output_index=1)] * 8,
        named("response.output_text.done", text="é" * 8),
        named("response.output_item.added", output_index=2, item=CALL),
        named("response.function_call_arguments.delta", output_index=2, delta='{"a": 1}'),
        named("response.completed", response={"status": "completed", "usage": USAGE, "output": [CALL]}),
    ],
    "messages": [
        named("message_start", message={"model": "m", "usage": SPLIT}),
        *[block("thinking_delta", thinking="h")] * 5,
        block("signature_delta", signature="xyz"),
        named("ping"),
        *[block("text_delta", text="é")] * 8,
        named("content_block_start", index=1, content_block={"type": "tool_use", "id": "c", "name": "f", "input": {}}),
        block("input_json_delta", partial_json='{"a": 1}'),
        named("message_delta", delta={"stop_reason": "tool_use"}, usage={"input_tokens": 4, "output_tokens": 9}),
        named("message_stop"),
    ],
}
WHOLES = {
    "responses": {
        "model": "m",
        "status": "completed",
        "usage": USAGE,
        "output": [
            {"type": "reasoning", "summary": [{"text": "h" * 5}]},
            {"type": "message", "content": [{"text": "é" * 8}]},
            CALL | {"arguments": '{"a": 1}'},
        ],
    },
    "messages": {
        "type": "message",
        "model": "m",
        "stop_reason": "tool_use",
        "usage": SPLIT | {"output_tokens": 9},
        "content": [
            {"type": "thinking", "thinking": "h" * 5},
            {"type": "text", "text": "é" * 8},
            {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
        ],
    },
}


def whole(api, value):
    return decode(value if isinstance(value, bytes) else json.dumps(value).encode(), api=api, stream=False)


def test_responses_body():
    body = APIS["responses"].body(Request("m", TALK, 7, body=FIELDS), OPTIONS)
    assert body["input"][1]["content"] == [
        {"type": "input_text", "text": "hi"},
        {"type": "input_image", "image_url": PICTURE, "detail": "auto"},
    ]
    assert body["input"][3:5] == [
        {"type": "function_call", "call_id": "y", "name": "f", "arguments": '{"a":1}'},
        {"type": "function_call_output", "call_id": "x", "output": "ok"},
    ]
    assert body | {"input": 0} == {
        "model": "m",
        "input": 0,
        "stream": True,
        "max_output_tokens": 7,
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
    }


def test_messages_body():
    body = APIS["messages"].body(Request("m", TALK, None, body=FIELDS), OPTIONS)
    asked, called, answered = body.pop("messages")
    assert asked["content"][1]["source"] == {"type": "base64", "media_type": "image/png", "data": "QUJD"}
    assert called["content"] == [{"type": "tool_use", "id": k, "name": "f", "input": {"a": 1}} for k in "xy"]
    assert answered["content"] == [{"type": "tool_result", "tool_use_id": k, "content": "ok"} for k in "xy"]
    assert body == {
        "model": "m",
        "system": "be brief",
        "stream": True,
        "max_tokens": 1024,
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    }


@pytest.mark.parametrize(("choice", "expected"), [("required", {"disable_parallel_tool_use": True}), ("none", {})])
def test_messages_turns_parallel_calls_off_only_where_it_has_a_field_for_that(choice, expected):
    fields = FIELDS | {"tool_choice": choice, "parallel_tool_calls": False}
    sent = APIS["messages"].body(Request("m", TALK, 1, body=fields), OPTIONS)["tool_choice"]
    assert sent == {"type": sent["type"]} | expected


def test_pooling_bodies():
    def body(api, *texts, ids=None):
        return APIS[api].body(Request("m", [{"role": "user", "content": text} for text in texts], 5, ids), OPTIONS)

    assert body("embeddings", "a", "b") == {"model": "m", "input": ["a", "b"]}
    assert body("embeddings", ids=[1, 2])["input"] == [[1, 2]]
    assert body("rerank", "q", "a", "b") == {"model": "m", "query": "q", "documents": ["a", "b"]}
    assert body("rerank", "a b c d e f g h") == {"model": "m", "query": "a b", "documents": ["c d e f g h"]}


KEYS = st.sampled_from(["role", "content", "type", "text", "image_url", "tool_calls", "function", "arguments", *FIELDS])
ODD = st.recursive(
    st.sampled_from([None, 1, "", "tool", "system", "image_url", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.dictionaries(KEYS, ODD), max_size=3), st.dictionaries(KEYS, ODD))
def test_odd_requests_are_left_for_the_server_to_judge(messages, fields):
    for api in APIS.values():
        assert api.body(Request("m", messages, 1, body=fields), OPTIONS)["model"] == "m"


@pytest.mark.parametrize("api", STREAMS)
def test_a_reply_reads_the_same_however_it_comes(api):
    streamed = decode(*STREAMS[api], api=api)
    for reply in (streamed, decode(*cut(b"".join(STREAMS[api]), 7), api=api), whole(api, WHOLES[api])):
        assert (reply.failure, reply.model, reply.finish_reason) == (None, "m", "tool_calls")
        assert (reply.text, reply.reasoning) == ("é" * 8, "h" * 5)
        assert reply.tool_calls == [{"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}]
        assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens) == (30, 20, 9)
    assert (len(streamed.event_ns), streamed.event_ns[0]) == (15, 1)


@pytest.mark.parametrize("api", STREAMS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data())
def test_batches_change_nothing(api, data):
    events = [*STREAMS[api], STREAMS[api][9].replace(b"event: ", b"event: error\nid: ")]
    runs = data.draw(st.lists(st.tuples(st.sampled_from(events), st.integers(1, 6)), max_size=6))
    pieces = [event for event, count in runs for _ in range(count)]
    slow = dataclasses.replace(APIS[api], read_plain_text=None, read_plain_reasoning=None)
    one, other = decode(*pieces, api=api), decode(*pieces, api=slow)
    assert (outcome(one), one.event_ns) == (outcome(other), other.event_ns)


@pytest.mark.parametrize(
    ("reason", "finish"), [("model_context_window_exceeded", "length"), ("refusal", "content_filter"), ("new", "new")]
)
def test_messages_endings_and_thinking_tokens(reason, finish):
    usage = {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 5}}
    ending = named("message_delta", delta={"stop_reason": reason}, usage=usage)
    streamed = decode(*STREAMS["messages"][:12], ending, named("message_stop"), api="messages")
    for reply in (streamed, whole("messages", WHOLES["messages"] | {"stop_reason": reason, "usage": usage})):
        assert (reply.failure, reply.finish_reason, reply.reasoning_tokens) == (None, finish, 5)


def test_responses_with_a_custom_tool_and_a_tool_search():
    search = {"type": "tool_search_call", "call_id": None, "arguments": {"paths": ["a"]}}
    call = {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": ""}
    response = {"status": "completed", "output": [search, call | {"input": "ls"}]}
    streamed = decode(
        *(named("response.output_item.added", output_index=k, item=item) for k, item in enumerate([search, call])),
        named("response.custom_tool_call_input.delta", output_index=1, delta="ls"),
        named("response.completed", response=response),
        api="responses",
    )
    for reply in (streamed, whole("responses", response)):
        assert (reply.failure, reply.finish_reason) == (None, "tool_calls")
        assert [made["function"] for made in reply.tool_calls] == [{"name": "f", "arguments": "ls"}]


@pytest.mark.parametrize("api", STREAMS)
def test_plain_text_is_decoded_in_batches(api):
    singly = []
    counting = dataclasses.replace(APIS[api], read=lambda data: singly.append(data) or APIS[api].read(data))
    assert decode(*[STREAMS[api][9]] * 100, api=counting).text == "é" * 100
    assert len(singly) == 1


@pytest.mark.parametrize(
    ("api", "ending", "kind"),
    [
        ("responses", named("response.failed", response={"error": {"message": "died"}}), "server_error"),
        ("responses", named("response.completed", response={"status": "cancelled"}), "server_error"),
        ("responses", named("response.incomplete", response={"incomplete_details": {"reason": "filter"}}), None),
        *[(api, b'data: {"type":"error","message":"died"}\n\n', "server_error") for api in STREAMS],
        *[(api, ending, "truncated") for api in STREAMS for ending in (b"", DONE)],
    ],
)
def test_endings(api, ending, kind):
    failure = decode(*STREAMS[api][:12], ending, api=api).failure
    assert (failure and failure.kind) == kind


@pytest.mark.parametrize(
    ("api", "body", "kind"),
    [
        *[("embeddings", {"data": [{"embedding": good}]}, None) for good in ([-1e-9, 2], [[0.5]], "AAAA")],
        *[("embeddings", {"data": [{"embedding": bad}]}, "bad_event") for bad in ([], [1, None], "", None, 3, ["a"])],
        ("rerank", {"results": [{"index": 0, "relevance_score": 1}]}, None),
        ("rerank", [{"index": 0, "score": 0.5}], None),
        ("rerank", {"results": [{"index": 0}]}, "bad_event"),
        *[(api, body, "empty") for api in ("embeddings", "rerank") for body in (b"", {}, {"data": [], "results": []})],
        *[(api, {"error": "died"}, "server_error") for api in ("embeddings", "rerank")],
    ],
)
def test_results_are_checked(api, body, kind):
    reply = whole(api, body)
    assert (reply.failure and reply.failure.kind, reply.output_tokens) == (kind, None if kind else 0)
