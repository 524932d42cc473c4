"""Laying flags over a plan. A flag also removes the keys of the plan that would contradict it."""

from collections.abc import Mapping
from typing import Any

from tokenrig.errors import TokenrigError
from tokenrig.plan.values import one_or_many

_LEVELS = ("load.stages", "load.concurrency", "load.rate", "load.speedup")
_LENGTHS = ("load.requests", "load.conversations", "load.duration", "load.passes")
_DATA = tuple(f"workload.data.{key}" for key in ("path", "hub", "files", "config", "split", "revision"))
_SECTIONS = ("target", "deployment", "workload", "load")
# Merging two of these would give a value that nobody wrote.
WHOLE_VALUES = (
    "models",
    "response_format",
    "input_tokens",
    "output_tokens",
    "prefix_tokens",
    "conversation_prefix_tokens",
    "turns",
    "think_time",
    "cancel_after",
)
_REPLACES = {
    "workload.data": _DATA,
    "workload.data.path": _DATA,
    "workload.data.hub": ("workload.data.path",),
    **{f"workload.{key}": (f"workload.{key}",) for key in WHOLE_VALUES},
    "target.url": ("deployment", "target.urls"),
    "target.urls": ("deployment", "target.url"),
    "deployment.engine": ("target.url", "target.urls"),
    "target.tls.insecure": ("target.tls.ca_file",),
    "target.tls.ca_file": ("target.tls.insecure",),
    "server_metrics.urls": ("server_metrics.prometheus",),
    "server_metrics.prometheus.url": ("server_metrics.urls",),
    "load.stages": _LEVELS,
    "load.concurrency": _LEVELS,
    "load.rate": _LEVELS,
    "load.speedup": _LEVELS,
    "load.requests": _LENGTHS,
    "load.conversations": _LENGTHS,
    "load.duration": _LENGTHS,
    "load.burstiness": ("load.arrival",),
}


def apply_overrides(data: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    for key in _displaced(data, overrides):
        _remove(data, key)
    for key, value in overrides.items():
        *sections, name = key.split(".")
        holder = data
        for depth, section in enumerate(sections):
            if holder.get(section) is None:
                holder[section] = {}
            holder = holder[section]
            if not isinstance(holder, dict):
                if depth or section not in _SECTIONS:
                    outer = ".".join(sections[: depth + 1])
                    raise TokenrigError(f"cannot set {key}: {outer} is not written as keys; set the whole of {outer}")
                break  # validation reports the malformed section
        else:
            holder[name] = _combined(key, holder.get(name), value)


def _displaced(data: dict[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    keys = [other for key in overrides for other in _REPLACES.get(key, ())]
    keys += [key for key in overrides if key.startswith("load.")]
    if {"load.concurrency", "load.speedup"} & overrides.keys() and "load.rate" not in overrides:
        keys += ["load.arrival", "load.burstiness"]
    if overrides.get("load.arrival", "gamma") != "gamma":
        keys.append("load.burstiness")
    if {"load.requests", "load.conversations"} & overrides.keys() and "load.duration" not in overrides:
        keys.append("load.at_deadline")
    deployment = data.get("deployment")
    engine = deployment.get("engine") if isinstance(deployment, dict) else None
    if engine and overrides.get("deployment.engine", engine) != engine:
        keys.append("deployment")
    return keys


def _remove(data: dict[str, Any], key: str) -> None:
    *sections, name = key.split(".")
    holder: Any = data
    for section in sections:
        holder = holder.get(section) if isinstance(holder, dict) else None
    if not isinstance(holder, dict):
        return
    holder.pop(name, None)
    if sections == ["load"] and isinstance(holder.get("stages"), list):
        for stage in holder["stages"]:
            if isinstance(stage, dict):
                stage.pop(name, None)


def _combined(key: str, old: Any, new: Any) -> Any:
    if key == "checks":
        return [*(one_or_many(old) or ()), *(one_or_many(new) or ())]
    if key == "target.headers" and isinstance(old, dict) and isinstance(new, dict):
        replaced = {name.lower() for name in new}
        old = {name: value for name, value in old.items() if name.lower() not in replaced}
    return merged(old, new)


def merged(old: Any, new: Any) -> Any:
    """`new` over `old`: mappings are merged at every level, and anything else is replaced."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new
