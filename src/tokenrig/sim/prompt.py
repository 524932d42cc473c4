"""How the simulator counts a conversation, in whichever API it came."""

import zlib
from typing import Any, NamedTuple

from msgspec.json import encode

MEDIA_TOKENS = {"image": 256, "audio": 128, "video": 1024}


class Turn(NamedTuple):
    role: str
    text: str


def content_text(content: str | list[dict[str, Any]] | None) -> str:
    """One word for each token of a message's content."""
    return " ".join(map(_part_text, content)) if isinstance(content, list) else content or ""


def _part_text(part: dict[str, Any]) -> str:
    for medium, count in MEDIA_TOKENS.items():
        if medium in str(part.get("type")):  # equal media give equal tokens, and so are cached
            return " ".join([f"<|{medium}:{zlib.crc32(encode(part)):x}|>"] * count)
    return str(part.get("text") or "")


def call_text(name: str, arguments: str) -> str:
    # The arguments come first because they are what was generated, and so what is cached.
    return f"{arguments} <|call:{name}|>"


def apply_template(turns: list[Turn], tools: list[dict[str, Any]] | None = None) -> list[str]:
    tokens = ["<|tools|>", *encode(tools).decode().split(), "<|end|>"] if tools else []
    for turn in turns:
        tokens += [f"<|{turn.role}|>", *turn.text.split(), "<|end|>"]
    tokens.append("<|assistant|>")
    return tokens


def plain_text(turns: list[Turn]) -> str:
    return "\n".join(turn.text for turn in turns)
