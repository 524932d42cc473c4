"""A config as a plan for tokenrig's own commands, which have no sweep, breakers or inference-perf reports."""

import re
from pathlib import Path
from typing import Any

from tokenrig.compat.inference_perf.config import Config
from tokenrig.compat.inference_perf.document import PLACEHOLDER
from tokenrig.compat.inference_perf.reading import read_config
from tokenrig.compat.inference_perf.translate import Translation, translate

_COMPAT = "`tokenrig compat inference-perf`"
_ONLY_A_VARIABLE = re.compile(rf"(Bearer )?{PLACEHOLDER.pattern}")


def to_run(path: Path) -> tuple[dict[str, Any], list[str]]:
    _, translation = _translated(path, keep_unset=False)
    return translation.data, translation.notes


def to_print(path: Path) -> tuple[dict[str, Any], list[str]]:
    """With `${NAME}` for each secret, and for each placeholder that has no value."""
    config, translation = _translated(path, keep_unset=True)
    data, notes = translation.data, translation.notes
    Translation(_each_text(data, lambda text: PLACEHOLDER.sub("1", text)), []).plan()
    _name_secrets(config, data, notes)
    workload = data["workload"]
    if "path" in workload.get("data", ()) or "text_file" in workload or "tls" in data["target"]:
        notes.append("paths in a plan are relative to its file; inference-perf's are to the working directory")
    return _each_text(data, lambda text: PLACEHOLDER.sub(r"${\1}", text.replace("${", "$${"))), notes


def _translated(path: Path, keep_unset: bool) -> tuple[Config, Translation]:
    config, warnings = read_config(path, keep_unset=keep_unset)
    translation = translate(config)
    notes = translation.notes
    notes[:0] = warnings
    if config.load.sweep:
        notes.append(f"load.sweep: this plan has only its probe; `tokenrig search` or {_COMPAT} chooses the stages")
    if config.load.circuit_breakers:
        notes.append(f"load.circuit_breakers: work only in {_COMPAT}")
    if config.tokenizer and config.tokenizer.token:
        notes.append("tokenizer.token: is not part of a plan; set HF_TOKEN")
    if config.model_fields_set & {"report", "storage"}:
        notes.append(f"report, storage: a plan writes a run directory; {_COMPAT} writes inference-perf's files too")
    return config, translation


def _name_secrets(config: Config, data: dict[str, Any], notes: list[str]) -> None:
    def name(holder: dict[str, Any], key: str, variable: str) -> None:
        if key in holder and not _ONLY_A_VARIABLE.fullmatch(holder[key]):
            holder[key] = f"REPLACE_ENV_{variable}"
            notes.append(f"{key}: may be a secret, so it is left out; set {variable}")

    target = data["target"]
    name(target, "api_key", "API_KEY")
    prometheus = data.get("server_metrics", {}).get("prometheus", {})
    for holder, variable in ((target, "SERVER_URL"), (prometheus, "PROMETHEUS_URL")):
        if re.search("[@?#]", holder.get("url", "")):
            name(holder, "url", variable)
    for header in target.get("headers", ()):
        if header.lower() not in map(config.api.slo_header, ("ttft", "tpot")):
            name(target["headers"], header, "HEADER_" + re.sub(r"\W", "_", header).upper())


def _each_text(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
