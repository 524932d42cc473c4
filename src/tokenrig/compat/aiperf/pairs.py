"""The `key:value` syntax of --extra-inputs, --header and --goodput. Errors repeat no value, since one may be a key."""

import re
from typing import Any

import msgspec

from tokenrig.errors import TokenrigError

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def extra_inputs(values: list[str]) -> dict[str, Any]:
    return _fields("--extra-inputs", values, ",", convert=True)


def headers(values: list[str]) -> dict[str, str]:
    # A comma separates two headers only where a name follows it, so `Accept: a/b, c/d` stays whole.
    fields = _fields("--header", values, r",(?=\s*[\w-]+:(?!//))", convert=False)
    return {name: str(value) for name, value in fields.items()}


def goodput_limits(values: list[str]) -> dict[str, float]:
    limits = _fields("--goodput", " ".join(values).split(), ",", convert=False)
    try:
        return {tag: float(limit) for tag, limit in limits.items()}
    except (ValueError, TypeError, OverflowError):
        raise TokenrigError("--goodput: a limit is not a number; write it as time_to_first_token:500") from None


def _fields(flag: str, values: list[str], separator: str, convert: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for value in values:
        if value.lstrip().startswith("{"):
            try:
                fields |= msgspec.json.decode(value)
            except (msgspec.DecodeError, RecursionError, UnicodeError):
                raise TokenrigError(f"{flag}: a value starts with {{ but is not valid JSON; correct it") from None
            continue
        for part in re.split(separator, value):
            key, colon, text = (piece.strip() for piece in part.partition(":"))
            if not (key and colon):
                raise TokenrigError(f"{flag}: expected key:value or a JSON object; quote values that hold spaces")
            fields[key] = _converted(text) if convert else text
    return fields


def _converted(text: str) -> Any:
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,99})", text):
        return int(text)
    if re.fullmatch(r"-?((0|[1-9][0-9]{0,99})\.[0-9]*|\.[0-9]+)", text):
        return float(text)
    return _WORDS.get(text.lower(), text)
