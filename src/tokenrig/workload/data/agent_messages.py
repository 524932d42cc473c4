"""Recorded messages and tools, in OpenTelemetry's, OpenAI's or Anthropic's form, as OpenAI's chat API takes them."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tokenrig.workload.conversation import Message, Part
from tokenrig.workload.data.agent_graph import mappings
from tokenrig.workload.data.cells import BadRow, shown

_UNSENT = ("reasoning", "thinking", "redacted_thinking")


def read_messages(value: Any, name: str, role: str | None = None) -> list[Message]:
    return [message for recorded in mappings(value, name) for message in _messages(recorded, role)]


def read_instructions(value: Any) -> list[Message]:
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        value = mappings(value, "gen_ai.system_instructions")
    return list(_messages({"role": "system", "parts": value}, None)) if value else []


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in mappings(value, "gen_ai.tool.definitions"):
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        if not isinstance(function.get("name"), str):
            raise BadRow("a tool definition has no name; add it")
        schema = function.get("parameters") or function.get("input_schema") or {"type": "object", "properties": {}}
        known = {key: function[key] for key in ("name", "description", "strict") if function.get(key) is not None}
        tools.append({"type": "function", "function": known | {"parameters": schema}})
    return tools


def tool_calls_of(message: Message) -> tuple[dict[str, Any], ...]:
    return tuple((message.fields or {}).get("tool_calls", ()))


def text_of(message: Message) -> str:
    return "".join(part for part in message.parts if isinstance(part, str))


def _messages(recorded: dict[str, Any], default_role: str | None) -> Iterator[Message]:
    """Each tool result becomes a message of its own."""
    if isinstance(recorded.get("message"), dict):  # a choice of a whole response
        recorded = recorded["message"]
    role = recorded.get("role") or default_role
    if not isinstance(role, str):
        raise BadRow("a message has no role; add it")
    content = recorded.get("parts") or recorded.get("content") or []
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    parts: list[Part] = []
    tool_calls = [_tool_call(call) for call in mappings(recorded.get("tool_calls") or [], "tool_calls")]
    has_results = False
    for part in mappings(content, "a message's content"):
        kind = part.get("type")
        if kind in ("tool_call", "tool_use"):
            tool_calls.append(_tool_call(part))
        elif kind in ("tool_call_response", "tool_result"):
            has_results = True
            result = _text(_first(part, "response", "result", "content"))
            yield Message("tool", (result,), {"tool_call_id": _text(_first(part, "id", "tool_use_id"))}, "")
        elif kind not in _UNSENT:
            parts.append(_part(part))
    fields = {key: recorded[key] for key in ("tool_call_id", "name") if recorded.get(key)}
    fields |= {"tool_calls": tool_calls} if tool_calls else {}
    if parts or tool_calls or not has_results:
        yield Message(role, tuple(parts), fields or None, "")


def _part(part: dict[str, Any]) -> Part:
    kind = part.get("type")
    if kind in ("text", "input_text", "output_text"):
        return _text(_first(part, "content", "text"))
    if kind in ("image_url", "input_audio", "video_url"):
        return part
    modality, mime_type = part.get("modality"), str(part.get("mime_type"))
    if kind == "blob" and modality == "audio":
        audio = {"data": part.get("content"), "format": "mp3" if "mp" in mime_type else "wav"}
        return {"type": "input_audio", "input_audio": audio}
    if kind in ("blob", "uri") and modality in ("image", "video", "audio"):
        url = part.get("uri") or f"data:{mime_type};base64,{part.get('content')}"
        return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
    raise BadRow(f"a message has a part of type {shown(kind)}, which cannot be sent; remove it")


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = _text(_first(function, "arguments", "input")) or "{}"
    return {
        "id": _text(call.get("id")),
        "type": "function",
        "function": {"name": _text(function.get("name")), "arguments": arguments},
    }


def _first(part: dict[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), "")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()
