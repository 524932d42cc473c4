"""OpenAI's chat and completions APIs, and /tokenize, as vLLM speaks them."""

import time
import uuid
import zlib
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.json import encode

from tokenrig.sim.api import JSON_FORMATS, Ask, Count, Usage, decode, forced_tool
from tokenrig.sim.connection import ApiError
from tokenrig.sim.handoff import Params
from tokenrig.sim.prompt import Turn, apply_template, call_text, content_text, plain_text


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Struct):
    function: _Function


class _Message(Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None

    def turn(self) -> Turn:
        calls = [call_text(call.function.name, str(call.function.arguments)) for call in self.tool_calls or ()]
        return Turn(self.role, " ".join(filter(None, [content_text(self.content), *calls])))


class _Format(Struct):
    type: str


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    echo: bool | None = None
    n: Literal[1] | None = None
    response_format: _Format | None = None
    temperature: float | None = None
    kv_transfer_params: Params | None = None


class _ChatBody(_Body):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | _Call | None = None


class _CompletionBody(_Body):
    prompt: str | list[int | str | list[int]]


class _TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[_Message] | None = None


def parse_chat(raw: bytearray, model: str) -> Ask:
    body = decode(raw, _ChatBody)
    turns, choice = [message.turn() for message in body.messages], body.tool_choice
    functions = [tool.get("function") for tool in body.tools or ()]
    names = [function.get("name") for function in functions if isinstance(function, dict)]
    tool = forced_tool(names, choice.function.name if isinstance(choice, _Call) else None, choice == "required")
    limit = body.max_completion_tokens or body.max_tokens
    return _ask(body, apply_template(turns, body.tools), plain_text(turns), limit, _Writer(body, model, True, tool))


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
        tokens = apply_template([message.turn() for message in body.messages])
    elif body.prompt is not None:
        tokens = body.prompt.split()
    else:
        raise ApiError(400, "Give either `prompt` or `messages`.")
    return body.model, [zlib.crc32(token.encode()) >> 1 for token in tokens]


def _ask(body: _Body, tokens: Sequence[Hashable], text: str, limit: int | None, writer: "_Writer") -> Ask:
    if body.stream_options and not body.stream:
        raise ApiError(400, "Stream options can only be defined when `stream=True`.", "stream_options")
    as_json = bool(writer.tool or (body.response_format and body.response_format.type in JSON_FORMATS))
    stream, echo, greedy = bool(body.stream), bool(body.echo), body.temperature == 0
    return Ask(
        body.model, tokens, text, limit, stream, writer, echo, as_json, greedy=greedy, transfer=body.kv_transfer_params
    )


class _Writer:
    def __init__(self, body: _Body, model: str, chat: bool, tool: str | None = None) -> None:
        self.tool = tool
        self._chat = chat
        self._stream_usage = bool(body.stream_options and body.stream_options.include_usage)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": body.model or model,
        }
        # Events differ only in their text, so the rest is encoded once.
        self._before, _, self._after = self._text_event("TEXT", None).rpartition(b'"TEXT"')

    def opening(self) -> list[bytes]:
        delta = {"role": "assistant", **(self._call("") if self.tool else {"content": ""})}
        return [_event(self._choice({"delta": delta}, None))] if self._chat else []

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
        message = {"role": "assistant", **(self._call(text) if self.tool else {"content": text})}
        content = {"message": message} if self._chat else {"text": text}
        return encode(self._choice(content, reason) | ({"usage": _usage(usage)} if usage else {}))

    def _text_event(self, text: str, reason: str | None) -> bytes:
        delta = {"tool_calls": [{"index": 0, "function": {"arguments": text}}]} if self.tool else {"content": text}
        return _event(self._choice({"delta": delta} if self._chat else {"text": text}, reason))

    def _call(self, arguments: str) -> dict[str, Any]:
        call = {"index": 0, "id": f"call_{uuid.uuid4().hex}", "type": "function"}
        return {"content": None, "tool_calls": [call | {"function": {"name": self.tool, "arguments": arguments}}]}

    def _choice(self, content: dict[str, Any], reason: str | None) -> dict[str, Any]:
        reason = "tool_calls" if reason and self.tool else reason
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
