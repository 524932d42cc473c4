"""The metrics of one phase, gathered as its records stream past."""

import math
from array import array
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from tokenrig.compat.aiperf.catalog import ERROR_ADJUSTED, METRICS, TOTALS
from tokenrig.compat.aiperf.over_time import over_time
from tokenrig.compat.aiperf.records import error_details, is_error, times_ns
from tokenrig.record.model import RequestRecord

RANKS = (1, 5, 10, 25, 50, 75, 90, 95, 99)
Blocks = dict[str, dict[str, Any]]


class Phase:
    def __init__(self, replay: bool) -> None:
        self.succeeded = 0
        self._replay = replay
        self._errors: Counter[tuple[tuple[str, Any], ...]] = Counter()
        self._samples: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._samples["inter_chunk_latency"] = array("f")  # there is one for every token
        self._spans = array("d")
        self._lags_ms = array("d")
        self._mismatches = 0
        self._first_ns, self._last_ns = math.inf, 0

    @property
    def completed(self) -> int:
        return self.succeeded + self._errors.total()

    def add(self, record: RequestRecord, values: dict[str, Any]) -> None:
        released, start, end = times_ns(record)
        waits = {"credit_to_start_latency": (start - released) / 1e6, "effective_latency": (end - released) / 1e6}
        for tag, value in (values | waits).items():
            self._samples[tag].extend(value if isinstance(value, list) else (value,))
        first = record.event_ns[0] if "time_to_first_token" in values else math.nan
        isl, osl = (values.get(f"{side}_sequence_length", math.nan) for side in ("input", "output"))
        self._spans.extend((start / 1e9, first / 1e9, end / 1e9, isl, osl))
        if self._replay and record.due_ns is not None:
            self._lags_ms.append((start - record.due_ns) / 1e6)
        if is_error(record):
            self._errors[tuple(error_details(record).items())] += 1
            return
        self.succeeded += 1
        self._first_ns, self._last_ns = min(self._first_ns, start), max(self._last_ns, end)
        if asked := record.requested_output_tokens:
            self._mismatches += abs(osl - asked) > min(asked * 0.05, 50)

    def error_summary(self) -> list[dict[str, Any]]:
        return [{"error_details": dict(details), "count": count} for details, count in self._errors.most_common()]

    def blocks(self) -> Blocks:
        if not self.completed:
            return {}
        samples = {tag: np.asarray(values) for tag, values in self._samples.items() if values}
        spans = np.asarray(self._spans).reshape(-1, 5)
        blocks = {tag: _described(values) for tag, values in samples.items()} | over_time(spans)
        if errors := self._errors.total():
            blocks |= {f"adj_{tag}": _adjusted(samples[tag], errors) for tag in ERROR_ADJUSTED if tag in samples}
        figures = self._figures(blocks, float(spans[:, 2].max() - spans[:, 0].min()))
        blocks |= {tag: {"avg": float(value)} for tag, value in figures.items() if value is not None}
        return {tag: {"unit": unit} | blocks[tag] for tag, (_, unit) in METRICS.items() if tag in blocks}

    def _figures(self, blocks: Blocks, window_s: float) -> dict[str, float | None]:
        figures: dict[str, float | None] = {
            total: blocks[tag]["sum"] for total, (tag, _) in TOTALS.items() if tag in blocks
        }
        # A sum that lacks some requests' lengths would understate the throughput.
        for total in ("total_isl", "total_osl"):
            if total in figures and blocks[TOTALS[total][0]]["count"] < self.succeeded:
                del figures[total]
        isl, osl, errors = figures.get("total_isl"), figures.get("total_osl"), self._errors.total()
        good = blocks.get("good_request_count", {}).get("sum")
        amounts = {
            "request_throughput": self.succeeded or None,
            "input_token_throughput": isl,
            "output_token_throughput": osl,
            "total_token_throughput": isl and osl and isl + osl,
            "goodput": good,
        }
        figures |= {tag: amount / window_s for tag, amount in amounts.items() if amount is not None and window_s}
        cached, prompts = (figures.get(f"total_usage_prompt_{name}") for name in ("cache_read_tokens", "tokens"))
        if self._lags_ms:
            lags = np.asarray(self._lags_ms) - min(self._lags_ms)
            figures |= {f"replay_sched_lag_p{rank}": float(np.percentile(lags, rank)) for rank in (50, 90, 99)}
        return figures | {
            "benchmark_duration": (self._last_ns - self._first_ns) / 1e9 if self.succeeded else None,
            "request_count": self.succeeded or None,
            "error_request_count": errors or None,
            "completed_request_count": self.completed,
            "request_error_rate": 100 * errors / self.completed,
            "good_request_count": good,
            "good_request_fraction": good and good / self.completed,
            "osl_mismatch_count": self._mismatches if "osl_mismatch_diff_pct" in blocks else None,
            "overall_usage_prompt_cache_read_pct": cached and 100 * cached / prompts if prompts else None,
        }


def _described(values: Any) -> dict[str, Any]:
    total = float(values.sum(dtype=np.float64))
    ranks = {f"p{rank}": float(value) for rank, value in zip(RANKS, np.percentile(values, RANKS), strict=True)}
    spread = {"min": float(values.min()), "max": float(values.max()), "std": float(values.std())}
    return {"avg": total / values.size, **ranks, **spread, "count": values.size, "sum": total}


def _adjusted(values: Any, errors: int) -> dict[str, Any]:
    """Each failure counts as endless, and a figure that it makes endless is left out."""
    padded = np.concatenate((values, np.full(errors, np.inf)))
    ranks = zip(RANKS, np.percentile(padded, RANKS, method="nearest"), strict=True)
    finite = {f"p{rank}": float(value) for rank, value in ranks if math.isfinite(value)}
    return finite | {"min": float(values.min()), "count": padded.size}
