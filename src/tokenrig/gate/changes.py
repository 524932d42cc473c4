"""What is shown beside a verdict: the server's options that changed, and its own metrics that moved."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from tokenrig.analysis.comparison_setup import flattened
from tokenrig.gate.results import OptionChange, ServerChange

Figures = dict[str, Any]

_VOLATILE = ("host", "hosts", "port", "devices", "ready_timeout", "stop_timeout")
_NOT_OPTIONS = ("url", "metrics", "deployment", "model")
_LEAST_MOVE = 0.05
_MOST_MOVES = 6


def server_options(manifest: Figures) -> Figures:
    """The deployment as it was written, or for a URL, what the server says of itself."""
    described = {key: value for key, value in manifest["server"].items() if key not in _NOT_OPTIONS}
    keys = flattened(manifest["plan"].get("deployment") or {"server": described})
    kept = {key: value for key, value in keys if value is not None and key.rpartition(".")[2] not in _VOLATILE}
    # The history writes 8.0 as 8.
    return kept | {key: int(value) for key, value in kept.items() if isinstance(value, float) and value.is_integer()}


def option_changes(before: Figures, after: Figures) -> list[OptionChange]:
    changed = (key for key in sorted(before | after) if before.get(key) != after.get(key))
    return [OptionChange(key, before.get(key), after.get(key)) for key in changed]


def server_metrics(stages: Sequence[Figures]) -> dict[str, float]:
    """The median over several runs of one stage."""
    runs = [dict(flattened(stage.get("server") or {})) for stage in stages]
    return {name: median(values) for name, values in _numbers(runs).items() if name != "sources"}


def server_changes(before: Sequence[Figures], after: Figures, where: str = "") -> list[ServerChange]:
    """The figures that left the range of the baseline's runs, the largest moves first."""
    moves = []
    for name, earlier in _numbers(before).items():
        if (now := after.get(name)) is not None and not min(earlier) <= now <= max(earlier):
            usual = median(earlier)
            moves.append((abs(now - usual) / max(abs(now), abs(usual)), ServerChange(name + where, usual, now)))
    moves.sort(key=lambda move: -move[0])
    return [change for size, change in moves if size >= _LEAST_MOVE][:_MOST_MOVES]


def _numbers(runs: Sequence[Figures]) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for run in runs:
        for name, value in run.items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                found.setdefault(name, []).append(value)
    return found
