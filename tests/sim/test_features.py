"""Adapters, media, tools and structured output, as our own client's decoder reads them."""

import json

import httpx
import pytest
from support.sim import simulator

from tokenrig.sim.settings import SimSettings
from tokenrig.wire.apis import APIS
from tokenrig.wire.reply import ReplyDecoder
from tokenrig.wire.request import BodyOptions, Request

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
TALKING = pytest.mark.parametrize("api", ["chat", "responses", "messages"])


@pytest.fixture(scope="module", params=[{"step_ms": 0}, {"itl_ms": 0}], ids=["batching", "fixed"])
def ask(request):
    def ask(name, messages, tokens=4, model="sim", stream=True, **fields):
        api = APIS[name]
        body = api.body(Request(model, messages, tokens, body=fields), BodyOptions(stream, True, False, "max_tokens"))
        response = client.post(f"/v1{api.path}", json=body, headers=api.headers)
        decoder = ReplyDecoder(api, stream=stream, status=response.status_code, content_type="", content_encoding="")
        decoder.feed([response.content], [1], {})
        return decoder.finish(2)

    settings = SimSettings(adapters=["lora"], **request.param)
    with simulator(settings) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["sim", "lora"]
        yield ask


def user(content):
    return {"role": "user", "content": content}


@TALKING
def test_output_is_cached_for_the_next_turn_of_the_same_model(ask, api):
    first = [user(f"{api} " * 13)]
    reply = ask(api, first, 48)
    second = [*first, {"role": "assistant", "content": reply.text}, user("more")]
    assert (reply.input_tokens, reply.cached_tokens) == (16, 0)
    assert ask(api, second).cached_tokens == 48  # the last token was never computed, so its block is not full
    other = ask(api, second, model="lora")
    assert (other.cached_tokens, other.model) == (0, "lora")


@TALKING
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("tokens", [1, 6])
def test_tool_calls_and_json(ask, api, stream, tokens):
    for choice, name in (("required", "first"), (TOOLS[1], "second")):
        reply = ask(api, [user("go")], tokens, stream=stream, tools=TOOLS, tool_choice=choice)
        (call,) = reply.tool_calls
        assert (call["function"]["name"], reply.finish_reason, reply.text) == (name, "tool_calls", "")
        assert len(json.loads(call["function"]["arguments"])["text"].split()) == tokens
    result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
    history = [user("go"), {"role": "assistant", "tool_calls": [call]}, result]
    reply = ask(api, history, tokens, stream=stream, response_format={"type": "json_object"})
    assert (len(json.loads(reply.text)["text"].split()), reply.input_tokens) == (tokens, 10 + tokens)
    assert ask(api, [user("go")], tool_choice="required").failure.kind == "http_400"


@pytest.mark.parametrize(
    ("api", "kind", "count"),
    [
        *[(api, "image_url", 256) for api in ("chat", "responses", "messages")],
        ("chat", "input_audio", 128),
        ("chat", "video_url", 1024),
    ],
)
def test_media_count(ask, api, kind, count):
    assert ask(api, [user([{"type": kind, kind: {"url": "data:x/y;base64,QQ=="}}])]).input_tokens == count + 3


@pytest.mark.parametrize("given", ["a, b", ["a", "b"]])
def test_adapters_are_a_list_or_names_between_commas(given):
    assert SimSettings(adapters=given).adapters == ("a", "b")
