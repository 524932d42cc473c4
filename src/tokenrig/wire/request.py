"""One call to a model, before it is put in any API's form."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct


class Request(Struct, gc=False):
    model: str
    messages: list[dict[str, Any]]  # in OpenAI's chat form
    max_tokens: int | None
    token_ids: list[int] | None = None
    body: dict[str, Any] = {}  # this call's own fields, which win over all others


@dataclass(frozen=True, slots=True)
class BodyOptions:
    stream: bool
    include_usage: bool
    ignore_eos: bool
    max_tokens_field: str | None  # None leaves the cap out
    extra: dict[str, Any] = field(default_factory=dict)
    null_fields: tuple[str, ...] = ()
    content_parts: bool = False  # chat text goes as a list of one part, not as a string


def prompt_text(request: Request) -> str:
    """The text of all messages, in order, joined with single spaces."""
    texts: list[str] = []
    for message in request.messages:
        content = message.get("content")
        if isinstance(content, str):
            texts.append(content)
        elif isinstance(content, list):
            texts += [part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)]
    return " ".join(texts)


def with_user_fields(body: dict[str, Any], request: Request, options: BodyOptions) -> dict[str, Any]:
    """Lay the user's top-level fields over ours. A None removes its field."""
    kept = body | options.extra | request.body
    if None in kept.values():
        kept = {name: value for name, value in kept.items() if value is not None}
    return dict.fromkeys(options.null_fields) | kept if options.null_fields else kept
