"""What shows only over many runs: slow drift, and the points where a series changed its level."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from tokenrig.gate.rule import MIN_BASELINE_RUNS, Metric, log_distance, median_variance, noise_of, significant

_MOST_LEVEL_RUNS = 10
_DRIFT_CONFIDENCE = 0.995
_SHORTEST_LEVEL = 3
_SMALLEST_STEP = 0.02
_STEP_CONFIDENCE = 0.99999  # high, since every position is tried
_STEP_WINDOWS = (3, 6, 12, 24)


def drift(metric: Metric, history_since_accept: Sequence[float]) -> float | None:
    """The change from the first level to the recent one, if it is for the worse and beyond tolerance and noise."""
    values = history_since_accept
    if len(values) < 2 * MIN_BASELINE_RUNS:
        return None
    count = min(_MOST_LEVEL_RUNS, max(MIN_BASELINE_RUNS, len(values) // 4))
    logs = [metric.log(value) for value in values]
    first, recent = median(logs[:count]), median(logs[-count:])
    error = noise_of(logs) * math.sqrt(2 * median_variance(count))
    harm = first - recent if metric.higher_is_better else recent - first
    limit = log_distance(metric.tolerated(math.exp(first)), not metric.higher_is_better)
    return math.expm1(recent - first) if harm > max(limit, significant(error, len(logs), _DRIFT_CONFIDENCE)) else None


def change_points(values: Sequence[float]) -> list[int]:
    """The index of the first value of each new level. A level lasts three runs or more, and differs by 2% or more."""
    if len(values) < 2 * _SHORTEST_LEVEL:
        return []
    logs = np.log(np.maximum(np.asarray(values, float), 1e-300))
    least = significant(noise_of(logs.tolist()), len(logs), _STEP_CONFIDENCE)
    found: list[int] = []
    segments = [(0, len(logs))]
    while segments:
        start, end = segments.pop()
        if (step := _clearest_step(logs[start:end], least)) is not None:
            found.append(start + step)
            segments += [(start, start + step), (start + step, end)]
    return sorted(found)


def _clearest_step(logs: np.ndarray, least: float) -> int | None:
    """Compares the medians on either side of each point: short windows see a brief level, long ones a small step."""
    best, clearest = least, None
    for width in (width for width in _STEP_WINDOWS if 2 * width <= len(logs)):
        medians = np.median(np.lib.stride_tricks.sliding_window_view(logs, width), axis=1)
        steps = np.abs(medians[width:] - medians[:-width])
        at = int(steps.argmax())
        score = steps[at] / math.sqrt(2 * median_variance(width))
        if steps[at] >= _SMALLEST_STEP and score > best:
            point = _boundary(logs, at + width, width, medians[at], medians[at + width])
            if _holds(logs, point, medians[at], medians[at + width]):
                best, clearest = score, point
    return clearest


def _boundary(logs: np.ndarray, near: int, width: int, before: float, after: float) -> int:
    """Medians say only roughly where a step is. This is the split that fits the two levels best."""
    start = max(0, near - 2 * width)
    around = logs[start : near + width]
    return start + 1 + int(np.cumsum(np.abs(around - before) - np.abs(around - after))[:-1].argmin())


def _holds(logs: np.ndarray, point: int, before: float, after: float) -> bool:
    """Two outliers in a row carry a median of three, and are no level."""
    if not _SHORTEST_LEVEL <= point <= len(logs) - _SHORTEST_LEVEL:
        return False
    sides = (logs[point - _SHORTEST_LEVEL : point + _SHORTEST_LEVEL] - before) / (after - before)
    return bool(sides[:_SHORTEST_LEVEL].max() < sides[_SHORTEST_LEVEL:].min())
