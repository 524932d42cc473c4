"""From a file and dotted flags to a checked config."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenrig.compat.inference_perf.config import Config
from tokenrig.compat.inference_perf.config_data import FORMS, Block
from tokenrig.compat.inference_perf.document import PLACEHOLDER, read_filled
from tokenrig.errors import TokenrigError
from tokenrig.plan.explain import dotted, explain
from tokenrig.plan.keys import all_keys, type_at
from tokenrig.plan.overrides import merged
from tokenrig.plan.yaml_file import Document, Location, parse_document
from tokenrig.wording import near_miss

_MOST_WARNINGS = 20
_SHORT_NAMES = {"num_unique_system_prompts": "num_groups", "num_users_per_system_prompt": "num_prompts_per_group"}


def flag_names() -> list[str]:
    long = [f"data.shared_prefix.{name}" for name in _SHORT_NAMES]
    return [".".join(key) for key in all_keys(Config)] + long


def read_config(path: Path | None, flags: Mapping[str, str] = {}, keep_unset: bool = False) -> tuple[Config, list[str]]:
    """The config, and a warning for each unknown key. With `keep_unset`, placeholders with no value stay as text."""
    document = read_filled(path, keep_unset) if path else Document("")
    data = {} if document.data is None else document.data
    if not isinstance(data, dict):
        raise TokenrigError(f"{path}: expected sections such as `api:`, `data:`, `load:` and `server:`")
    for at, spelling in document.spellings.items():
        # `api_key: 12e3` is not the number 12000.
        if type_at(Config, at) is str and (holder := _at(data, at[:-1]))[at[-1]] is not None:
            holder[at[-1]] = spelling
    data = _with_short_names(data)
    for name, text in flags.items():
        value = _flag_value(name, text)
        for key in reversed(name.split(".")):
            value = {key: value}
        data = merged(data, _with_short_names(value))

    def place(location: Location) -> str:
        location = tuple(key for key in location if key not in FORMS)
        by_flag = any(location[: name.count(".") + 1] == tuple(name.split(".")) for name in flags)
        if by_flag:
            return f"--{dotted(location)}"
        return ": ".join(filter(None, (document.place(location), dotted(location))))

    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        for problem in error.errors():
            if isinstance(problem["input"], str) and (unset := PLACEHOLDER.search(problem["input"])):
                advice = f"the plan depends on this value; set the environment variable {unset[1]}"
                raise TokenrigError(f"{place(problem['loc'])}: {advice}") from None
        raise TokenrigError(explain(error, Config, place)) from None
    unknown = list(_take_unknown(config, ()))
    warnings = [f"{place(at)}: unknown key, ignored{_hint(at, block)}" for at, block in unknown[:_MOST_WARNINGS]]
    if len(unknown) > _MOST_WARNINGS:
        warnings.append(f"{len(unknown) - _MOST_WARNINGS} more unknown keys are ignored")
    return config, warnings


def _at(data: Any, location: Location) -> Any:
    for key in location:
        data = data[key]
    return data


def _with_short_names(data: dict[str, Any]) -> dict[str, Any]:
    """One spelling, so that a flag replaces the file's key whichever each uses."""
    block = data["data"].get("shared_prefix") if isinstance(data.get("data"), dict) else None
    for long, short in _SHORT_NAMES.items():
        if isinstance(block, dict) and long in block and short not in block:
            block[short] = block.pop(long)
    return data


def _flag_value(name: str, text: str) -> Any:
    kind = type_at(Config, tuple(name.split(".")))
    if kind is bool:
        return text.lower() in ("true", "1", "yes")
    if kind is str or not text.lstrip().startswith(("[", "{", "null")):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        raise TokenrigError(f"--{name}: expected JSON; check its quotes and brackets") from None
    return parse_document(text, f"--{name}", variables=False).data


def _take_unknown(value: Any, at: Location) -> Iterator[tuple[Location, Block]]:
    """Each unknown key, which is then dropped: it may be a misspelt secret."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _take_unknown(item, (*at, index))
    elif isinstance(value, Block):
        extra = value.model_extra or {}
        yield from (((*at, key), value) for key in extra)
        extra.clear()
        for name in type(value).model_fields:
            yield from _take_unknown(getattr(value, name), (*at, name))


def _hint(at: Location, block: Block) -> str:
    name = str(at[-1])
    if not (homes := [key[:-1] for key in all_keys(Config) if key[-1] == name]):
        near = near_miss(name, type(block).model_fields)
        return f"; did you mean {near}?" if near else ""
    home = min(homes, key=lambda home: (home[: len(at) - 1] != at[:-1], len(home)))
    return f"; does it belong under {'.'.join(home)}?" if home else "; does it belong at the top level?"
