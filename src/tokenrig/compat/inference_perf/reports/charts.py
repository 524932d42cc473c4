"""`--analyze`: which charts the stage files allow."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenrig.compat.common import show, warn
from tokenrig.compat.inference_perf.reports.plot import Panel, plot
from tokenrig.errors import TokenrigError

Point = dict[str, float]

_QPS, _CONCURRENCY, _OUTPUT = "Achieved requests/s", "Concurrency", "Output tokens/s"
# An axis, and the keys under `successes` that hold it.
_LATENCY = {
    "Mean time to first token (ms)": ("latency", "time_to_first_token", "mean"),
    "Mean latency per output token (ms)": ("latency", "normalized_time_per_output_token", "mean"),
    "Mean inter-token latency (ms)": ("latency", "inter_token_latency", "mean"),
}
_THROUGHPUT = {f"{of.title()} tokens/s": ("throughput", f"{of}_tokens_per_sec") for of in ("input", "output", "total")}
_GOODPUT = {
    "Good requests (%)": ("goodput_metrics", "goodput_percentage"),
    "Good requests/s": ("goodput_metrics", "request_goodput"),
}
_CHARTS = {
    "latency_vs_qps": [(_QPS, y) for y in _LATENCY],
    "throughput_vs_qps": [(_QPS, y) for y in _THROUGHPUT],
    "goodput_vs_qps": [(_QPS, y) for y in _GOODPUT],
    "latency_vs_concurrency": [(_CONCURRENCY, y) for y in _LATENCY],
    "throughput_vs_concurrency": [(_CONCURRENCY, y) for y in _THROUGHPUT],
    "throughput_vs_latency": [(x, _OUTPUT) for x in _LATENCY],
}
_LARGEST_FILE = 64 << 20


def analyze(folders: Sequence[Path], unified: Path | None) -> None:
    """Draw each folder's charts into it, and those of all of them together into `unified`."""
    runs: dict[str, list[Point]] = {}
    for folder in folders:
        files = sorted(folder.glob("stage_*_lifecycle_metrics.json"))
        points = [point for file in files if "_session_" not in file.name and (point := _point(file))]
        if not points:
            warn(f"{folder} has no stage_*_lifecycle_metrics.json to draw; give a folder of reports")
            continue
        label = folder.name + (" (SIMULATED)" if _simulated(folder) else "")
        runs[f"{label} ({len(runs) + 1})" if label in runs else label] = points
        _draw({label: points}, folder)
    if unified and runs:
        _draw(runs, unified)


def _load(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() and file.stat().st_size <= _LARGEST_FILE else None
    except (OSError, ValueError, RecursionError):
        return None


def _simulated(folder: Path) -> bool:
    return "tokenrig.simulated" in str(_load(folder / "validation.json"))


def _number(tree: Any, *keys: str) -> float | None:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return float(tree) if isinstance(tree, int | float) and 0 <= tree < 1e18 else None


def _point(file: Path) -> Point | None:
    report = _load(file)
    if (rate := _number(report, "load_summary", "achieved_rate")) is None:
        warn(f"{file} is left out: it is not a stage's report")
        return None
    concurrency = _number(report, "load_summary", "concurrency")
    point = {_CONCURRENCY: concurrency} if concurrency else {_QPS: rate}
    for axis, keys in (_LATENCY | _THROUGHPUT | _GOODPUT).items():
        if (value := _number(report, "successes", *keys)) is not None:
            point[axis] = value * 1000 if axis in _LATENCY else value
    return point


def _draw(runs: dict[str, list[Point]], folder: Path) -> None:
    for name, axes in _CHARTS.items():
        panels = [
            Panel(x, y, [sorted((p[x], p[y]) for p in points if x in p and y in p) for points in runs.values()])
            for x, y in axes
        ]
        if panels := [panel for panel in panels if any(panel.lines)]:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                plot(panels, list(runs)).save(folder / f"{name}.png")
            except OSError as error:
                raise TokenrigError(f"cannot write charts to {folder} ({error.strerror}); check the folder") from None
            show(f"Chart saved to {folder / name}.png")
