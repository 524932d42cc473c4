"""What the server said about itself during a stage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenrig.record.model import StageRecord
from tokenrig.record.server import GAUGES, ServerSample

Line = tuple[NDArray[np.int64], NDArray[np.float64]]  # times and values

_TOTALS = ("preemptions", "prompt_tokens", "output_tokens")
_RATIOS = {
    "prefix_hit_share": ("prefix_hits", "prefix_queries", 1),
    "acceptance_rate": ("accepted_tokens", "draft_tokens", 1),
    **{f"{name}_ms": (f"{name}_sum", f"{name}_count", 1000) for name in ("queue_time", "prefill_time", "decode_time")},
}
# Counters that fall more often than this come from several replicas behind one address, and say nothing.
_MOST_RESTARTS = 2


def series(samples: Iterable[ServerSample]) -> dict[str, Line]:
    """All sources merged. A counter becomes its growth since the first sample, across restarts."""
    lines = defaultdict(list)
    for own in by_source(samples):
        for name, line in _lines(own).items():
            lines[name].append(line)
    return {name: _merge(name, parts) for name, parts in lines.items()}


def server_figures(stage: StageRecord, samples: list[ServerSample]) -> dict[str, Any] | None:
    if not samples:
        return None
    sources, merged = by_source(samples), series(samples)
    end_ns = stage.end_ns or max(sample.at_ns for sample in samples)
    # The samples from before and after the stage show an idle server.
    gauges = {name: _within(merged[name], stage.start_ns, end_ns) for name in GAUGES if name in merged}
    engines = [own for own in sources if any(sample.engine for sample in own)]
    restarts = [_restarts(own) for own in engines]
    figures: dict[str, Any] = {"engine": ", ".join(sorted({s.engine for s in samples if s.engine})) or None}
    for name, (_, values) in gauges.items():
        if name != "gpus" and values.size:
            figures[name] = {"mean": float(values.mean()), "max": float(values.max())}
    figures |= _queue(gauges)
    if max(restarts, default=0) <= _MOST_RESTARTS:
        growth = growth_of(merged)
        if stage.end_ns and all(covers(own, stage) for own in engines):
            figures |= {name: round(growth[name]) for name in _TOTALS if name in growth}
        for name, (part, whole, scale) in _RATIOS.items():
            if part in growth and growth.get(whole):
                figures[name] = scale * growth[part] / growth[whole]
    if "gpus" in merged:
        figures["gpus"] = round(merged["gpus"][1].max())
        watts = [_watts(own, stage.start_ns, end_ns) for own in sources if any("gpus" in s.values for s in own)]
        if all(watts):
            figures["energy_j"] = sum(filter(None, watts)) * (end_ns - stage.start_ns) / 1e9
    return figures | {"restarts": sum(restarts), "sources": len(sources)}


def growth_of(lines: dict[str, Line]) -> dict[str, float]:
    """How much each counter grew, given `series`."""
    return {name: float(values[-1]) for name, (_, values) in lines.items() if name not in GAUGES}


def covers(own: list[ServerSample], stage: StageRecord) -> bool:
    """Whether a source was read both before and after the stage."""
    return stage.end_ns is not None and own[0].at_ns <= stage.start_ns and own[-1].at_ns >= stage.end_ns


def by_source(samples: Iterable[ServerSample]) -> list[list[ServerSample]]:
    sources = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.at_ns):
        sources[sample.source].append(sample)
    return list(sources.values())


def _raw(own: list[ServerSample]) -> Iterator[tuple[str, Line]]:
    for name in dict.fromkeys(name for sample in own for name in sample.values):
        having = [sample for sample in own if name in sample.values]
        times = np.array([sample.at_ns for sample in having], np.int64)
        yield name, (times, np.array([sample.values[name] for sample in having], np.float64))


def _lines(own: list[ServerSample]) -> dict[str, Line]:
    lines = {}
    for name, (times, values) in _raw(own):
        if name not in GAUGES:
            # A series with labels appears when it is first used, so one that comes late began at zero.
            steps = np.diff(values, prepend=values[0] if name in own[0].values or name == "energy_j" else 0)
            values = np.cumsum(np.where(steps < 0, values, steps))
        lines[name] = times, values
    return lines


def _restarts(own: list[ServerSample]) -> int:
    counters = (line for name, line in _raw(own) if name not in GAUGES)
    return len({at for times, values in counters for at in times[1:][np.diff(values) < 0].tolist()})


def _merge(name: str, parts: list[Line]) -> Line:
    """Each source's value holds until its next sample; a gauge ends with its source's last."""
    if len(parts) == 1:
        return parts[0]
    times = np.unique(np.concatenate([own for own, _ in parts]))
    held = np.empty((len(parts), times.size))
    for row, (own, values) in zip(held, parts, strict=True):
        row[:] = values[np.maximum(np.searchsorted(own, times, "right") - 1, 0)]
        row[times < own[0]] = np.nan
        if name in GAUGES:
            row[times > own[-1]] = np.nan
    if name == "kv_usage":
        return times, np.nanmax(held, axis=0)
    return times, np.nanmean(held, axis=0) if name == "gpu_util" else np.nansum(held, axis=0)


def _within(line: Line, start_ns: int, end_ns: int) -> Line:
    times, values = line
    inside = (times >= start_ns) & (times <= end_ns)
    return times[inside], values[inside]


def _queue(gauges: dict[str, Line]) -> dict[str, float]:
    if "waiting" not in gauges or not gauges["waiting"][0].size:
        return {}
    times, waiting = gauges["waiting"]
    figures = {"waiting_share": float((waiting > 0).mean())}
    if "running" in gauges:
        running = gauges["running"][1][np.isin(gauges["running"][0], times[waiting > 0])]
        if running.size:
            figures["running_when_waiting"] = float(np.median(running))
    return figures


def _watts(own: list[ServerSample], start_ns: int, end_ns: int) -> float | None:
    """Mean power. An exporter may refresh far less often than it is asked, so only its changes count."""
    lines = _lines(own)
    if "energy_j" in lines:
        times, joules = lines["energy_j"]
        changes = np.flatnonzero(np.diff(joules) > 0) + 1
        if changes.size < 2 or times[changes[-1]] == times[changes[0]]:
            return None
        return float((joules[changes[-1]] - joules[changes[0]]) / (times[changes[-1]] - times[changes[0]]) * 1e9)
    if "power_w" in lines and (watts := _within(lines["power_w"], start_ns, end_ns)[1]).size:
        return float(watts.mean())
    return None
