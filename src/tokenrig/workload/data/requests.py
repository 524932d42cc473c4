"""Rows that each hold a request or a chat. The formats differ in little but their names for things and their units."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenrig.workload.conversation import Message, Part
from tokenrig.workload.data.attachments import attachment, listed
from tokenrig.workload.data.cells import BadRow, shown
from tokenrig.workload.data.chats import chat_turns, read_messages, split_body
from tokenrig.workload.data.columns import column_of, our_fields, text_of
from tokenrig.workload.data.json_rows import embedded_json
from tokenrig.workload.data.rows import Item, Reading, Row, Turn

_MEDIA = ("image", "audio", "video")
_BESIDE_MESSAGES = ("tools", "tool_choice", "parallel_tool_calls", "response_format", "temperature", "top_p", "stop")
_UNIT_IN_NAME = re.compile(r"(?:[\W_]|(?<=[a-z])(?=[A-Z])|(?i:time|stamp)(?=ms))((?i:ms|s))\W*$")
_IDS = list[int]


def read_request(
    row: Row,
    reading: Reading,
    *,
    unit: str | None = None,
    block_tokens: int = 512,
    live: bool = False,
    sessions: bool = True,
    history: bool = True,
) -> Iterator[Item]:
    """`live` is the default for recorded chats; `history` says whether a session's rows carry the earlier ones."""
    fields = our_fields(row, reading.data)
    if (body := row.fields.get("payload") or row.fields.get("body")) and not reading.data.columns.get("prompt"):
        fields |= _from_body(body)
    turns = _turns(fields, row, reading, block_tokens, live)
    if not turns:
        return
    session = fields.get("conversation") if sessions or "conversation" in reading.data.columns else None
    if session is not None and history and "messages" not in fields and turns[0].hash_ids is None:
        turns[0].history = True
    yield Item(turns, _time(fields, row, reading, unit), None if session is None else text_of(session, "the session"))


def read_trtllm(row: Row, reading: Reading) -> Iterator[Item]:
    request = row.get("input")
    if isinstance(request, dict):
        row = Row({key: value for key, value in (row.value | request).items() if value is not request}, row.place)
    return read_request(row, reading)


def read_multi_turn(row: Row, reading: Reading) -> Iterator[Item]:
    entries = row.get("turns")
    if not isinstance(entries, list) or not entries:
        raise BadRow(f'turns is {shown(entries)}; write a list such as [{{"text": "Hi"}}]')
    turns: list[Turn] = []
    times = []
    for entry in entries:
        inner = Row(entry if isinstance(entry, dict) else {"text": entry}, row.place)
        fields = our_fields(inner, reading.data)
        times.append(_time(fields, inner, reading, "ms"))
        for turn in _turns(fields, inner, reading, 512, live=False):
            if turns and turn.pause_s is None and times[-1] is not None and times[-2] is not None:
                turn.pause_s = max(times[-1] - times[-2], 0.0)
            turn.history = bool(turns)
            turns.append(turn)
    if turns:
        yield Item(turns, times[0])


def _from_body(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        return {}
    prompt = next((body[key] for key in ("messages", "prompt", "input") if body.get(key) is not None), None)
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], dict):
        if isinstance(prompt[0], int):
            return {"token_ids": prompt, "extra": body}
        if len(prompt) > 1:
            raise BadRow(f"the body holds {len(prompt)} prompts; write a row for each")
        prompt = prompt[0]
    return {"extra": body} | ({} if prompt is None else {"messages" if isinstance(prompt, list) else "prompt": prompt})


def _time(fields: dict[str, Any], row: Row, reading: Reading, usual_unit: str | None) -> float | None:
    if "time" not in fields:
        return None
    named = _UNIT_IN_NAME.search(column_of("time", row, reading.data))
    return reading.cells.time(fields["time"], "the time", named[1].lower() if named else None, usual_unit)


def _turns(fields: dict[str, Any], row: Row, reading: Reading, block_tokens: int, live: bool) -> list[Turn]:
    cap = reading.cells.tokens(fields.get("output_tokens"), "the output length")
    body = None
    if "extra" in fields:
        body, body_cap = split_body(fields["extra"], "extra", reading)
        cap = body_cap if cap is None else cap
    if cap == 0:
        reading.note("left out for 0 output tokens", row.place, "Traces record a failed request that way.")
        return []
    if "messages" in fields:
        turns = _chat(fields, row, reading, live)
        body = dict(_settings(row, reading)) | (body or {})
    elif "input_tokens" in fields and not ("prompt" in fields or "token_ids" in fields):
        turns = _lengths(fields, row, reading, reading.data.block_tokens or block_tokens)
    else:
        turns = [_prompt(fields, row, reading)]
    for turn in turns:
        turn.output_tokens, turn.body = cap, body or None
        if "model" in fields:
            turn.model = text_of(fields["model"], "the model")
    if turns and "delay" in fields:
        turns[0].pause_s = reading.cells.pause(fields["delay"], "delay", "ms")
    if turns and isinstance(fields.get("response"), str):
        turns[-1].reply = fields["response"]
    return turns


def _settings(row: Row, reading: Reading) -> Iterator[tuple[str, Any]]:
    """Request fields beside the messages. A table holds them all as text."""
    for key in _BESIDE_MESSAGES:
        if (value := row.get(key)) is None:
            continue
        if key in ("temperature", "top_p"):
            value = reading.cells.number(value, key)
        elif key == "parallel_tool_calls" and isinstance(value, str):
            if value.strip().lower() not in ("true", "false"):
                raise BadRow(f"{key} is {shown(value)}; write true or false")
            value = value.strip().lower() == "true"
        yield key, _decoded(value)


def _chat(fields: dict[str, Any], row: Row, reading: Reading, live: bool) -> list[Turn]:
    choice = reading.data.turns
    live = choice != "recorded" if choice else live
    messages = _system(fields) + read_messages(fields["messages"])
    first = next((at for at, message in enumerate(messages) if message.role == "user"), None)
    if first is not None and (media := _media(fields, reading)):
        messages[first] = replace(messages[first], parts=(*media, *messages[first].parts))
    if not (turns := chat_turns(messages, live)):
        reading.note("left out for holding no user message", row.place, "Such a chat has nothing to send.")
    return turns


def _media(fields: dict[str, Any], reading: Reading) -> list[Part]:
    return [attachment(kind, value, reading.file.parent) for kind in _MEDIA for value in listed(fields.get(kind, []))]


def _system(fields: dict[str, Any]) -> list[Message]:
    return [Message("system", (text_of(fields["system"], "the system prompt"),))] if "system" in fields else []


def _prompt(fields: dict[str, Any], row: Row, reading: Reading) -> Turn:
    texts = [text_of(text, "the prompt") for text in listed(fields.get("prompt", []))]
    if texts and texts[0] is row.fields.get("instruction") and isinstance(extra := row.get("input"), str):
        texts.append(extra)  # Alpaca's layout
    parts: list[Part] = [text for text in texts if text.strip()]
    parts += _media(fields, reading)
    ids = _ids(fields["token_ids"], "input_ids") if "token_ids" in fields else None
    if not parts and not ids:
        raise BadRow(
            f"has no prompt or input length (its columns are {shown(', '.join(row.value))}); "
            "fill it in, or name the column in data.columns"
        )
    role = text_of(fields.get("role", "user"), "the role")
    return Turn((*_system(fields), Message(role, tuple(parts), joint="\n")) if parts else (), token_ids=ids or None)


def _lengths(fields: dict[str, Any], row: Row, reading: Reading, block: int) -> list[Turn]:
    tokens = reading.cells.tokens(fields["input_tokens"], "the input length")
    if not tokens:
        reading.note("left out for 0 input tokens", row.place, "An empty prompt cannot be sent.")
        return []
    if "hash_ids" not in fields:
        return [Turn(input_tokens=tokens)]
    ids = _ids(fields["hash_ids"], "hash_ids")
    if (len(ids) - 1) * block >= tokens:
        raise BadRow(
            f"{len(ids)} hash_ids of {block} tokens each do not fit in {tokens} input tokens; "
            "set data.block_tokens to the trace's block size"
        )
    if ids and (len(ids) + 1) * block <= tokens:
        advice = "The rest is fresh text. Check that data.block_tokens is the trace's block size."
        reading.note(f"with too few hash_ids to cover the prompt in blocks of {block}", row.place, advice)
    return [Turn(input_tokens=tokens, hash_ids=ids, block_tokens=block, block_scope=reading.file.name)]


def _ids(value: Any, name: str) -> list[int]:
    try:
        return msgspec.convert(_decoded(value), _IDS, strict=False)
    except msgspec.ValidationError:
        raise BadRow(f"{name} is {shown(value)}; write a list of whole numbers") from None


def _decoded(value: Any) -> Any:
    """A table keeps lists and objects as JSON text."""
    return embedded_json(value) or value if isinstance(value, str) and value.startswith(("[", "{")) else value
