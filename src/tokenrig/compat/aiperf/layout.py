"""The runs that one command makes, and where each one's files go."""

import math
from argparse import Namespace
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tokenrig.compat.aiperf.inputs import is_replay
from tokenrig.compat.aiperf.translate import model_names
from tokenrig.errors import TokenrigError

MAX_CELLS = 1000
# Each flag that takes a list, and its word in a folder's name.
_SWEPT = {
    "isl": "mean",
    "osl": "mean",
    "concurrency": "concurrency",
    "benchmark_duration": "duration",
    "request_rate": "rate",
    "request_count": "requests",
}
_EXPORT_SUFFIXES = (
    *(f"_server_metrics.{ending}" for ending in ("parquet", "jsonl", "json", "csv")),
    *("_gpu_telemetry.jsonl", "_timeslices.csv", "_timeslices.json", "_console.txt", "_raw.jsonl"),
    *(".parquet", ".csv", ".json", ".jsonl"),
)


@dataclass(frozen=True)
class Cell:
    """One point of a sweep. Its flags hold single values; its name is empty if nothing is swept."""

    name: str
    flags: Namespace


@dataclass(frozen=True)
class Files:
    summary: Path
    table: Path
    records: Path
    console: Path


def cells_of(flags: Namespace) -> list[Cell]:
    lists = {key: getattr(flags, key) or [None] for key in _SWEPT}
    if math.prod(map(len, lists.values())) > MAX_CELLS:
        raise TokenrigError(f"the sweep has over {MAX_CELLS} points; shorten its lists")
    cells = []
    for values in product(*lists.values()):
        chosen = dict(zip(lists, values, strict=True))
        name = "__".join(f"{_SWEPT[key]}_{value}" for key, value in chosen.items() if len(lists[key]) > 1)
        cells.append(Cell(name, Namespace(**vars(flags) | chosen)))
    return cells


def base_folder(flags: Namespace) -> Path:
    """`flags` are the first cell's."""
    if flags.artifact_dir:
        return Path(flags.artifact_dir)
    models = model_names(flags)
    model = models[0].replace("/", "_") + "_multi" * (len(models) > 1)
    kind = "anthropic" if flags.endpoint_type == "messages" else "openai"
    load = [f"concurrency{flags.concurrency or 1}"] if flags.concurrency or not flags.request_rate else []
    load += [f"request_rate{flags.request_rate}"] if flags.request_rate else []
    parts = [model, kind, flags.endpoint_type, *(["fixed_schedule"] if is_replay(flags) else load)]
    return Path("artifacts", "-".join(parts))


def in_order(cells: list[Cell], flags: Namespace) -> list[tuple[Cell, int]]:
    trials = range(flags.num_profile_runs)
    if flags.parameter_sweep_mode == "independent":
        return list(product(cells, trials))
    return [(cell, trial) for trial in trials for cell in cells]


def run_folder(base: Path, cell: Cell, trial: int) -> Path:
    if cell.flags.num_profile_runs == 1:
        return base / cell.name
    repeat = Path("profile_runs", f"{'trial' if cell.name else 'run'}_{trial + 1:04d}")
    return base / cell.name / repeat if cell.flags.parameter_sweep_mode == "independent" else base / repeat / cell.name


def aggregate_folder(base: Path, cell: Cell) -> Path:
    if cell.flags.parameter_sweep_mode == "independent":
        return base / cell.name / "aggregate"
    return base / "aggregate" / cell.name


def export_files(folder: Path, prefix: str | None) -> Files:
    stem = prefix and prefix.removesuffix(next((end for end in _EXPORT_SUFFIXES if prefix.endswith(end)), ""))
    summary, rest = (stem, stem) if stem else ("profile_export_aiperf", "profile_export")
    return Files(
        *(folder / name for name in (f"{summary}.json", f"{summary}.csv", f"{rest}.jsonl", f"{rest}_console.txt"))
    )
