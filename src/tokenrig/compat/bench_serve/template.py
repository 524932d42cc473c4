"""Wrapping a prompt in a model's chat template, for an endpoint that applies none."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from tokenrig.errors import TokenrigError

_FIX = "add --skip-chat-template, or use --backend openai-chat"


def load_template(tokenizer: str | None, variables: dict[str, Any]) -> Callable[[str], str]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    try:
        config = json.loads(_read(tokenizer, "tokenizer_config.json") or "{}")
        source = _read(tokenizer, "chat_template.jinja") or config["chat_template"]
        if isinstance(source, list):
            source = next(entry["template"] for entry in source if entry["name"] == "default")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        template = environment.from_string(source, {"strftime_now": datetime.now().strftime})
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and token
        }
    except Exception:  # The files are a stranger's, and may hold anything.
        raise TokenrigError(f"the tokenizer has no usable chat template; {_FIX}") from None

    def wrap(prompt: str) -> str:
        chat = {"messages": [{"role": "user", "content": prompt}], "add_generation_prompt": True}
        try:
            return template.render(tokens | chat | variables)
        except Exception as error:
            raise TokenrigError(f"the tokenizer's chat template failed ({type(error).__name__}); {_FIX}") from None

    return wrap


def _read(tokenizer: str | None, name: str) -> str | None:
    if not tokenizer:
        return None
    place = Path(tokenizer).expanduser()
    file = (place if place.is_dir() else place.parent) / name
    if not place.exists():
        import huggingface_hub as hub

        try:
            file = Path(hub.hf_hub_download(tokenizer, name))
        except Exception:  # The type of a network error depends on the hub's version.
            return None
    return file.read_text(encoding="utf-8") if file.is_file() else None
