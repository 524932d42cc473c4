"""Telling TensorRT-LLM's three kinds of file from each other and from plans."""

from pathlib import Path
from typing import Any, Literal

from tokenrig.errors import TokenrigError
from tokenrig.plan.yaml_file import Document, read_document

Kind = Literal["aggregated", "disaggregated", "proxy"]
MODES = ("e2e", "ctx_only", "gen_only")

_MARKS: dict[str, Kind] = {
    "server_configs": "aggregated",
    "worker_config": "disaggregated",
    "context_servers": "proxy",
    "generation_servers": "proxy",
}


def kind_of(data: Any) -> Kind | None:
    if not isinstance(data, dict) or data.keys() & {"target", "deployment", "workload", "cases", "defaults"}:
        return None
    return next((kind for key, kind in _MARKS.items() if key in data), None)


def recognises(path: Path) -> bool:
    try:
        return kind_of(read(path).data) is not None
    except TokenrigError:
        return False


def read(path: Path) -> Document:
    return read_document(path, variables=False)
