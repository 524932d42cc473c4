"""Other tools' config files, which any command takes in place of a plan."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenrig.compat.inference_perf import document as inference_perf

Converted = tuple[dict[str, Any], list[str]]  # the plan's data, and notes on whatever differs


@dataclass(frozen=True)
class Format:
    tool: str
    recognises: Callable[[Path], bool]
    converter: str  # a module with `to_run` and `to_print`, imported only when it is needed

    def to_run(self, path: Path) -> Converted:
        converted: Converted = import_module(self.converter).to_run(path)
        return converted

    def to_print(self, path: Path) -> Converted:
        converted: Converted = import_module(self.converter).to_print(path)
        return converted


FORMATS = (Format("inference-perf", inference_perf.recognises, "tokenrig.compat.inference_perf.convert"),)


def format_of(path: Path) -> Format | None:
    # A pipe can be read only once.
    return next((each for each in FORMATS if each.recognises(path)), None) if os.path.isfile(path) else None
