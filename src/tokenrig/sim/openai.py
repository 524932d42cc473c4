"""OpenAI's chat and completions APIs, and /tokenize, as vLLM speaks them."""

import time
import uuid
import zlib
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.json import encode

from tokenrig.sim.api import Ask, Usage, decode
from tokenrig.sim.connection import ApiError

_Count = Annotated[int, Meta(ge=1)]


class _Part(Struct):
    text: str = ""


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None

    def text(self) -> str:
        return " ".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct, kw_only=True):
    model: str | None = None
    max_tokens: _Count | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    echo: bool | None = None
    n: Literal[1] | None = None


class _ChatBody(_Body):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None


class _CompletionBody(_Body):
    prompt: str | list[int | str | list[int]]


class _TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[_Message] | None = None


def parse_chat(raw: bytearray, model: str) -> Ask:
    body = decode(raw, _ChatBody)
    text = "\n".join(message.text() for message in body.messages)
    limit = body.max_completion_tokens or body.max_tokens
    return _ask(body, _apply_template(body.messages), text, limit, _Writer(body, model, chat=True))


def parse_completion(raw: bytearray, model: str) -> Ask:
    body = decode(raw, _CompletionBody)
    prompt: str | Sequence[object] = body.prompt
    if len(body.prompt) == 1 and not isinstance(body.prompt[0], int):
        prompt = body.prompt[0]
    if not isinstance(prompt, str) and set(map(type, prompt)) - {int}:
        raise ApiError(400, "The simulator takes one prompt in each request.", "prompt")
    text = prompt if isinstance(prompt, str) else " ".join(map(str, prompt))
    tokens = text.split()
    if not tokens:
        raise ApiError(400, "The prompt cannot be empty.", "prompt")
    return _ask(body, tokens, text, body.max_tokens, _Writer(body, model, chat=False))


def parse_tokenize(raw: bytearray) -> tuple[str | None, list[int]]:
    """The model that was named, and an id for each token."""
    body = decode(raw, _TokenizeBody)
    if body.messages is not None:
        tokens = _apply_template(body.messages)
    elif body.prompt is not None:
        tokens = body.prompt.split()
    else:
        raise ApiError(400, "Give either `prompt` or `messages`.")
    return body.model, [zlib.crc32(token.encode()) >> 1 for token in tokens]


def _apply_template(messages: list[_Message]) -> list[str]:
    tokens = []
    for message in messages:
        tokens += [f"<|{message.role}|>", *message.text().split(), "<|end|>"]
    tokens.append("<|assistant|>")
    return tokens


def _ask(body: _Body, tokens: Sequence[Hashable], text: str, limit: int | None, writer: "_Writer") -> Ask:
    if body.stream_options and not body.stream:
        raise ApiError(400, "Stream options can only be defined when `stream=True`.", "stream_options")
    return Ask(body.model, tokens, text, limit, bool(body.stream), bool(body.echo), writer)


class _Writer:
    def __init__(self, body: _Body, model: str, chat: bool) -> None:
        self._chat = chat
        self._stream_usage = bool(body.stream_options and body.stream_options.include_usage)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        # Events differ only in their text, so the rest is encoded once.
        self._before, _, self._after = self._text_event("TEXT", None).rpartition(b'"TEXT"')

    def opening(self) -> list[bytes]:
        return [_event(self._choice({"delta": {"role": "assistant", "content": ""}}, None))] if self._chat else []

    def delta(self, text: str) -> bytes:
        return self._before + encode(text) + self._after

    def closing(self, text: str, reason: str, usage: Usage | None) -> list[bytes]:
        events = [self._text_event(text, reason)]
        if usage and self._stream_usage:
            events.append(_event({**self._envelope, "choices": [], "usage": _usage(usage)}))
        return events

    def end_marker(self) -> bytes:
        return b"data: [DONE]\n\n"

    def error(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % error.body

    def whole(self, text: str, reason: str, usage: Usage | None) -> bytes:
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return encode(self._choice(content, reason) | ({"usage": _usage(usage)} if usage else {}))

    def _text_event(self, text: str, reason: str | None) -> bytes:
        return _event(self._choice({"delta": {"content": text}} if self._chat else {"text": text}, reason))

    def _choice(self, content: dict[str, Any], reason: str | None) -> dict[str, Any]:
        return {**self._envelope, "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}


def _event(payload: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
