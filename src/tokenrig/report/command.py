"""The shell command that repeats a run, from the plan that its manifest stores."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from tokenrig.plan.secrets import HIDDEN

_MOST_FLAGS = 20
_WIDTH = 88
_FLAGS = {
    key: "--" + key.rpartition(".")[2].replace("_", "-")
    for section, names in {
        "target.": "url model api api_key timeout stall_timeout",
        "workload.": "input_tokens output_tokens prefix_tokens prefix_groups turns think_time tokenizer",
        "load.": "concurrency rate speedup requests conversations duration arrival ramp warmup_requests workers",
        "": "seed max_failures",
    }.items()
    for key in (section + name for name in names.split())
}
_SECTIONS = ("target", "workload", "load", "search", "server_metrics")


def repeat_command(plan: Mapping[str, Any], verb: str = "run") -> str:
    flags = list(_flags(_repeatable(plan)))
    if len(flags) > _MOST_FLAGS or not all(flag and flag.isprintable() and len(flag) < _WIDTH for flag in flags):
        return f"{_plan_file('plan.yaml', plan)}tokenrig {verb} plan.yaml"
    lines = [f"tokenrig {verb}"]
    for flag in flags:
        if len(lines[-1]) + len(flag) < _WIDTH:
            lines[-1] += f" {flag}"
        else:
            lines.append(f"  {flag}")
    return " \\\n".join(lines)


def compare_command(a: Mapping[str, Any], b: Mapping[str, Any], tolerance: float) -> str:
    files = _plan_file("a.yaml", a) + _plan_file("b.yaml", b)
    return f"{files}tokenrig compare a.yaml b.yaml --tolerance {tolerance * 100:g}%"


def _repeatable(plan: Mapping[str, Any]) -> dict[str, Any]:
    """The same salt again would measure the server's cache, and the same folder would be refused."""
    return {key: value for key, value in plan.items() if key not in ("salt", "out")}


def _plan_file(name: str, plan: Mapping[str, Any]) -> str:
    # No line of this YAML can end the here-document: only the plan's own keys start in the first column.
    text = yaml.safe_dump(_repeatable(plan), sort_keys=False, width=_WIDTH)
    return f"cat > {name} <<'END_OF_PLAN'\n{text}END_OF_PLAN\n"


def hides_secrets(plan: Mapping[str, Any]) -> bool:
    return HIDDEN in json.dumps(plan)


def _flags(plan: Mapping[str, Any]) -> Iterator[str]:
    """An empty string stands for a key that only a plan file can hold."""
    for name, value in plan.items():
        if name == "deployment":
            yield "--sim" if value.get("engine") == "sim" and value.keys() <= {"engine", "options"} else ""
            for key, setting in value.get("options", {}).items():
                yield shlex.join(["--sim-option", f"{key}={json.dumps(setting)}"])
        elif name == "checks":
            yield from (shlex.join(["--check", check]) for check in value)
        elif name in _SECTIONS:
            yield from (_flag(f"{name}.{key}", setting) for key, setting in value.items())
        else:
            yield _flag(name, value)


def _flag(key: str, value: Any) -> str:
    if key in _FLAGS and not isinstance(value, dict):
        return shlex.join([_FLAGS[key], ",".join(map(_word, value if isinstance(value, list) else [value]))])
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return ""
    return shlex.join(["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"])


def _word(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
