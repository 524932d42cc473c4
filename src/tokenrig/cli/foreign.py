"""Other tools' config files, which any command takes in place of a plan."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from tokenrig.compat.inference_perf import document as inference_perf
from tokenrig.compat.trtllm import document as trtllm
from tokenrig.errors import TokenrigError

Converted = tuple[dict[str, Any], list[str]]  # the data of a plan or a suite, and notes on whatever differs


@dataclass(frozen=True)
class Format:
    tool: str
    recognises: Callable[[Path], bool]
    converter: str  # a module with `to_run` and `to_print`, imported only when it is needed
    choices: tuple[str, ...] = ()  # the flags that they take, as keywords

    def to_run(self, path: Path, **choices: Any) -> Converted:
        converted: Converted = import_module(self.converter).to_run(path, **choices)
        return converted

    def to_print(self, path: Path, **choices: Any) -> Converted:
        converted: Converted = import_module(self.converter).to_print(path, **choices)
        return converted


FORMATS = (
    Format("inference-perf", inference_perf.recognises, "tokenrig.compat.inference_perf.convert"),
    Format("TensorRT-LLM", trtllm.recognises, "tokenrig.compat.trtllm.convert", ("model_map", "models_root", "mode")),
)


def choice_options() -> list[click.Parameter]:
    def option(flag: str, text: str, **more: Any) -> click.Option:
        return click.Option([flag], help=f"TensorRT-LLM: {text}", **more)

    return [
        option("--model-map", "where model aliases point. Repeatable.", metavar="FILE|ALIAS=PATH", multiple=True),
        option("--models-root", "the folder of models and data. Default: LLM_MODELS_ROOT.", metavar="DIR"),
        option("--mode", "a mode to run. Default: all. Repeatable.", type=click.Choice(trtllm.MODES), multiple=True),
    ]


def given_choices(found: Format | None, values: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if value}
    for name in given:
        if not found or name not in found.choices:
            raise TokenrigError(f"--{name.replace('_', '-')} is for TensorRT-LLM's files only; remove it")
    return given


def format_of(path: Path) -> Format | None:
    # A pipe can be read only once.
    return next((each for each in FORMATS if each.recognises(path)), None) if os.path.isfile(path) else None
