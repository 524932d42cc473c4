"""Reading requests in OpenAI's chat form, for the APIs that spell them otherwise.

Messages may come from a user's file. What is not recognised goes on unchanged, for the server to judge.
"""

from typing import Any

SYSTEM_ROLES = ("system", "developer")


def fields_of(value: Any, key: str) -> dict[str, Any]:
    """The object under `key`, or an empty one."""
    inner = value.get(key) if isinstance(value, dict) else None
    return inner if isinstance(inner, dict) else {}


def parts_of(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def text_of(message: dict[str, Any]) -> str:
    texts = (part.get("text") for part in parts_of(message) if isinstance(part, dict))
    return " ".join(text for text in texts if isinstance(text, str))


def calls_of(message: dict[str, Any]) -> list[tuple[Any, Any, Any]]:
    """The id, name and arguments of each tool call."""
    calls = message.get("tool_calls")
    return [
        (call.get("id"), function.get("name"), function.get("arguments"))
        for call in (calls if isinstance(calls, list) else [])
        if (function := fields_of(call, "function"))
    ]


def image_url(part: Any) -> str | None:
    if not isinstance(part, dict) or part.get("type") != "image_url":
        return None
    url = fields_of(part, "image_url").get("url") or part.get("image_url")
    return url if isinstance(url, str) else None
