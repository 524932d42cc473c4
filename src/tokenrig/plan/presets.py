"""Named workloads, each a short plan file that ships with the package."""

from pathlib import Path
from typing import Any, Literal, get_args

from tokenrig.errors import TokenrigError
from tokenrig.plan.yaml_file import parse_document
from tokenrig.wording import suggestion

PresetName = Literal["chat", "rag", "code", "long-context", "reasoning"]
PRESETS: tuple[str, ...] = get_args(PresetName)


def preset_text(name: str) -> str:
    if name not in PRESETS:
        raise TokenrigError(f"there is no preset {name[:40]!r}; {suggestion(name, PRESETS)}")
    return (Path(__file__).with_suffix("") / f"{name}.yaml").read_text(encoding="utf-8")


def preset_keys(name: str) -> dict[str, Any]:
    keys: dict[str, Any] = parse_document(preset_text(name), name).data["workload"]
    return keys
