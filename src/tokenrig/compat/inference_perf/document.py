"""A config file as plain data, with llm-d-benchmark's placeholders filled in."""

import os
import re
from pathlib import Path

from tokenrig.errors import TokenrigError
from tokenrig.plan.yaml_file import MAX_CHARACTERS, Document, parse_document, read_document, read_text
from tokenrig.wording import first_few

PLACEHOLDER = re.compile(r"REPLACE_ENV_([A-Za-z_][A-Za-z0-9_]*)")
_WITH_DEFAULT = re.compile(PLACEHOLDER.pattern + r'(?:\+{4}default=([^\s"]*))?')
_MARKS = {"server": "base_url", "api": "type", "data": "type"}


def recognises(path: Path) -> bool:
    try:
        data = read_document(path, variables=False).data
    except TokenrigError:
        return False
    if not isinstance(data, dict) or data.keys() & {"target", "deployment", "workload"}:
        return False
    return any(isinstance(data.get(section), dict) and key in data[section] for section, key in _MARKS.items())


def read_filled(path: Path, keep_unset: bool) -> Document:
    """Placeholders are filled in before parsing, so they may stand anywhere. Those left in comments do no harm."""
    growth = 0

    def fill(match: re.Match[str]) -> str:
        nonlocal growth
        value = os.environ.get(match[1]) or (match[2] and match[2].replace("____", " ")) or f"REPLACE_ENV_{match[1]}"
        if (growth := growth + len(value)) > MAX_CHARACTERS:
            raise TokenrigError(f"{path}: placeholders expand past {MAX_CHARACTERS >> 20} MiB of text; use fewer")
        if not value.isprintable():
            raise TokenrigError(f"{path}: the environment variable {match[1]} must be one line of text")
        return value

    document = parse_document(_WITH_DEFAULT.sub(fill, read_text(path)), str(path), variables=False)
    if not keep_unset and (unset := list(dict.fromkeys(PLACEHOLDER.findall(repr(document.data))))):
        raise TokenrigError(f"{path}: REPLACE_ENV_ needs the environment to set {first_few(unset, 10)}; export each")
    return document
