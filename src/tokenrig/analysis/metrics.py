"""A stage's figures. docs/metrics.md defines each one."""

from typing import Any

import numpy as np

from tokenrig.analysis.breakdown import breakdowns, cache_shares
from tokenrig.analysis.distribution import PERCENTILES, Figures, describe, ratio, to_ms, total
from tokenrig.analysis.intervals import percentile_interval
from tokenrig.analysis.samples import Columns, Samples
from tokenrig.analysis.timing_error import timing_error_ms
from tokenrig.record.model import StageRecord

_LOAD_KEYS = ("rate", "speedup", "concurrency")


def load_of(described: dict[str, Any]) -> dict[str, Any]:
    return {key: described[key] for key in _LOAD_KEYS if described.get(key) is not None}


def is_open_loop(load: dict[str, Any]) -> bool:
    return bool(load.get("rate") or load.get("speedup"))


def measure(stage: StageRecord, samples: Samples) -> Figures:
    complete = stage.end_ns is not None and stage.stopped is None
    counts = count_requests(stage, samples)
    succeeded, failed = counts["requests"]["succeeded"], counts["requests"]["failed"]
    seconds = _duration_s(stage, samples, complete)
    ok = samples.succeeded
    inputs, outputs = total(ok["input_tokens"]), total(ok["output_tokens"])
    cut = total(samples.cut["output_tokens"])
    return {
        "load": load_of(stage.load),
        "settings": {key: value for key, value in stage.load.items() if key not in _LOAD_KEYS},
        "complete": complete,
        "duration_s": seconds,
        **counts,
        "error_rate": ratio(failed, succeeded + failed),
        "ttft_ms": describe(ok["ttft"]),
        "ttfa_ms": describe(ok["ttfa"]),
        "itl_ms": samples.gaps.describe(),
        "tpot_ms": describe(ok["tpot"]),
        "e2e_ms": describe(ok["e2e"]),
        "send_lag_ms": describe(samples.sent["send_lag_ns"]),
        "intervals": _intervals(ok),
        "input_tokens": inputs,
        "output_tokens": outputs,
        "cut_output_tokens": cut,
        "requested_input_tokens": total(ok["requested_input_tokens"]),
        "requested_output_tokens": total(ok["requested_output_tokens"]),
        **cache_shares(ok),
        "token_sources": {side: dict(sources) for side, sources in samples.sources.items()},
        "requests_per_s": ratio(succeeded, seconds),
        "input_tokens_per_s": ratio(inputs, seconds),
        "output_tokens_per_s": None if outputs is None or cut is None else ratio(outputs + cut, seconds),
        "achieved": _achieved(stage, samples, seconds),
        "new_connections": samples.new_connections,
        "client": _client(stage, seconds),
        "timing_error_ms": timing_error_ms(samples),
        **breakdowns(samples, seconds, stage.cut_conversation),
    }


def _intervals(ok: Columns) -> Figures:
    order = np.argsort(ok["start_ns"], kind="stable")
    in_order = {f"{name}_ms": ok[name][order] for name in ("ttft", "tpot", "e2e")}
    return {
        name: {
            f"p{p}": [None if end is None else to_ms(end) for end in percentile_interval(values, p / 100)]
            for p in PERCENTILES
        }
        for name, values in in_order.items()
    }


def count_requests(stage: StageRecord, samples: Samples) -> Figures:
    """Account for every request, including those that left no record."""
    counts = {status: samples.statuses[status] for status in ("succeeded", "failed", "cancelled")}
    cancellations = dict(samples.cancellations)
    if (lost := stage.started - sum(counts.values())) > 0:
        counts["cancelled"] += lost
        recorded = cancellations.get("lost", {"count": 0})["count"]
        cancellations["lost"] = {"count": recorded + lost, "example": "in flight when the client stopped"}
    counts["unsent"] = max(samples.statuses["unsent"], (stage.planned or 0) - sum(counts.values()))
    return {
        "requests": {"scheduled": sum(counts.values())} | counts,
        "failures": dict(sorted(samples.failures.items(), key=lambda item: -item[1]["count"])),
        "cancellations": cancellations,
    }


def _duration_s(stage: StageRecord, samples: Samples, complete: bool) -> float | None:
    seconds = float(np.nanmax(samples.sent["end_ns"], initial=stage.start_ns) - stage.start_ns) / 1e9
    begun = samples.every["conversation"].max(initial=-1) + 1
    ended_by_count = samples.sent["end_ns"].size >= stage.load.get("requests", np.inf)
    ended_by_count |= begun >= stage.load.get("conversations", np.inf)
    if complete and stage.load.get("rate") and not ended_by_count:
        seconds = max(seconds, float(stage.load.get("duration") or 0))
    return seconds or None


def _achieved(stage: StageRecord, samples: Samples, seconds: float | None) -> Figures:
    starts, ends = samples.sent["start_ns"], samples.sent["end_ns"]
    arrivals = starts[(samples.sent["call"] == 0) & ~np.isnan(starts)]
    if not is_open_loop(stage.load):
        rate = ratio(arrivals.size, seconds)
    else:
        rate = ratio(arrivals.size - 1, float(np.ptp(arrivals)) / 1e9) if arrivals.size else None
    timed = ends >= starts
    starts, ends = np.sort(starts[timed]), np.sort(ends[timed])
    in_flight = np.arange(1, starts.size + 1) - np.searchsorted(ends, starts, side="right")
    return {
        "rate": rate,
        "mean_concurrency": ratio(float((ends - starts).sum()) / 1e9, seconds),
        "peak_concurrency": int(in_flight.max()) if starts.size else None,
    }


def _client(stage: StageRecord, seconds: float | None) -> Figures:
    if not stage.workers:
        return dict.fromkeys(("workers", "cpu_share", "longest_stall_ms"))
    wall_s = seconds if stage.end_ns is None else (stage.end_ns - stage.start_ns) / 1e9
    return {
        "workers": len(stage.workers),
        "cpu_share": ratio(max(worker.cpu_s for worker in stage.workers), wall_s),
        "longest_stall_ms": to_ms(max(worker.longest_stall_ns for worker in stage.workers)),
    }
