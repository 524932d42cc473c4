"""Recorded chats, in OpenAI's form or ShareGPT's, and whole request bodies, as turns."""

from itertools import cycle
from typing import Any

from tokenrig.workload.conversation import Message, Part
from tokenrig.workload.data.cells import BadRow, shown
from tokenrig.workload.data.columns import text_of
from tokenrig.workload.data.json_rows import embedded_json
from tokenrig.workload.data.rows import Reading, Turn

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("human", "prompter", "observation"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
}
_MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id")
_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_OURS = {"model", "stream", "stream_options", "messages", "prompt", "input", *_CAPS}


def read_messages(value: Any) -> list[Message]:
    if isinstance(value, str):
        value = embedded_json(value) or value
    if not isinstance(value, list):
        raise BadRow(f'the messages are {shown(value)}; write a list such as [{{"role": "user", "content": "Hi"}}]')
    return [_message(entry, role) for entry, role in zip(value, cycle(("user", "assistant")))]


def chat_turns(messages: list[Message], live: bool) -> list[Turn]:
    """A turn for each recorded reply if `live`, else one for it all. No turns if nobody asks anything."""
    turns: list[Turn] = []
    pending: list[Message] = []
    asked = False
    last_question = max((at for at, message in enumerate(messages) if _asks(message)), default=-1)
    for at, message in enumerate(messages):
        if message.role != "assistant" or (not live and at < last_question):
            pending.append(message)
            asked = asked or _asks(message)
        elif asked:
            reply = "".join(part for part in message.parts if isinstance(part, str))
            calls = tuple((message.fields or {}).get("tool_calls", ()))
            turns.append(Turn(tuple(pending), reply=reply, reply_tool_calls=calls, history=bool(turns)))
            pending, asked = [], False
        elif not turns:
            pending.append(message)
    return [*turns, Turn(tuple(pending), history=bool(turns))] if asked else turns


def split_body(body: Any, name: str, reading: Reading) -> tuple[dict[str, Any], int | None]:
    """The fields of a recorded request that are sent as they are, and its cap on the output."""
    if isinstance(body, str):
        body = embedded_json(body) or body
    if not isinstance(body, dict):
        raise BadRow(f"{name} is {shown(body)}; write a JSON object of request fields")
    cap = next((reading.cells.tokens(body[key], key) for key in _CAPS if body.get(key) is not None), None)
    return {key: value for key, value in body.items() if key not in _OURS and value is not None}, cap


def _asks(message: Message) -> bool:
    return message.role not in ("assistant", "system", "developer")


def _message(entry: Any, role_by_position: str) -> Message:
    if isinstance(entry, list) and len(entry) == 1:  # as in VisionArena
        entry = entry[0]
    if isinstance(entry, str):
        return Message(role_by_position, (entry,))
    if not isinstance(entry, dict):
        raise BadRow(f"a message is {shown(entry)}; write an object with a role and content")
    entry = {key.lower(): value for key, value in entry.items() if value is not None}
    written = entry.get("role") or entry.get("from") or role_by_position
    if not (role := _ROLES.get(str(written).strip().lower())):
        raise BadRow(f"a message's role is {shown(written)}; use system, user, assistant or tool")
    fields = {key: entry[key] for key in _MESSAGE_FIELDS if entry.get(key)}
    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list) or not all(
        isinstance(c, dict) and isinstance(c.get("function"), dict) for c in calls
    ):
        raise BadRow(f"tool_calls is {shown(calls)}; write a list of objects, each with an id and a function")
    content = next((entry[key] for key in ("content", "value", "text") if key in entry), None)
    if content is None and role != "assistant":
        raise BadRow(f"a {role} message has no content; add it")
    parts = content if isinstance(content, list) else [] if content is None else [text_of(content, "content")]
    return Message(role, tuple(map(_part, parts)), fields or None, "\n")


def _part(part: Any) -> Part:
    if not isinstance(part, dict):
        return text_of(part, "a content part")
    part = {key: value for key, value in part.items() if value is not None}  # Parquet gives every part every key.
    if part.get("type") in ("text", "input_text", "output_text") and len(part) == 2:
        return text_of(part.get("text"), "a content part's text")
    return dict(part)
