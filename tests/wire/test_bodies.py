from tokenrig.wire.apis import APIS
from tokenrig.wire.request import BodyOptions, Request

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": None},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x"}}]},
]
BARE = BodyOptions(stream=False, include_usage=True, ignore_eos=False, max_tokens_field=None, extra={})


def test_chat_body():
    options = BodyOptions(True, True, True, "max_completion_tokens", {})
    assert APIS["chat"].body(Request("m", MESSAGES, 8), options) == {
        "model": "m",
        "messages": MESSAGES,
        "stream": True,
        "max_completion_tokens": 8,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    assert APIS["chat"].auth_headers("k") == {"Authorization": "Bearer k"}


def test_completions_send_text_or_token_ids_and_nothing_unasked():
    body = APIS["completions"].body
    assert body(Request("m", MESSAGES, 8), BARE) == {"model": "m", "prompt": "Be brief. Hi", "stream": False}
    assert body(Request("m", MESSAGES, 8, token_ids=[1, 2]), BARE)["prompt"] == [1, 2]


def test_the_calls_fields_win_over_the_users_which_win_over_ours():
    options = BodyOptions(True, True, True, "max_tokens", {"stream_options": None, "ignore_eos": False, "seed": 1})
    body = APIS["chat"].body(Request("m", [], None, body={"seed": 2}), options)
    assert body == {"model": "m", "messages": [], "stream": True, "ignore_eos": False, "seed": 2}
