"""What the charts need from a stage's records. However large the run, the results are small."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenrig.analysis.distribution import Floats
from tokenrig.analysis.latencies import LATENCY_COLUMNS, latencies_in, lists_in, numbers_in, values_in

MOST_GAPS = 500_000
PERCENTS = np.concatenate([np.arange(99.0), [99, 99.25, 99.5, 99.75, 99.9, 100]])

_TIMES = ("origin_ns", "start_ns", "last_ns", "end_ns")
COLUMNS = (*LATENCY_COLUMNS, "start_ns", "end_ns", "status")
_KEPT = ("origin", "start", "first", "last", "end", "tokens", "tpot", "succeeded", "failed")
_SHORTEST_S = 1e-4


@dataclass(frozen=True)
class Requests:
    """The requests that a stage sent. Times are seconds on the run's clock, and NaN where unknown."""

    origin: Floats
    start: Floats
    first: Floats
    last: Floats
    end: Floats
    tokens: Floats
    tpot: Floats
    succeeded: Floats  # 1 or 0
    failed: Floats
    gaps: Floats  # a random sample where there are more than MOST_GAPS


def read_requests(batches: Iterable[pa.RecordBatch], gap_count: int) -> Requests:
    parts: dict[str, list[Floats]] = {name: [np.empty(0)] for name in (*_KEPT, "gaps")}
    random = np.random.default_rng(0) if gap_count > MOST_GAPS else None
    for batch in batches:
        origin, start, last, end = (numbers_in(batch, name) / 1e9 for name in _TIMES)
        status = values_in(batch, "status")
        succeeded, tokens = status == "succeeded", numbers_in(batch, "output_tokens")
        latencies = latencies_in(batch)
        first, tpot = latencies.first_ns / 1e9, latencies.tpot / 1e9
        columns = (origin, start, first, last, end, tokens, tpot, succeeded * 1.0, (status == "failed") * 1.0)
        for name, values in zip(_KEPT, columns, strict=True):
            parts[name].append(values[~np.isnan(start)])

        stamps, offsets = lists_in(batch, "event_ns")
        if random and stamps.size:
            at = random.integers(0, stamps.size, random.binomial(stamps.size, MOST_GAPS / gap_count))
        else:
            at = np.arange(stamps.size)
        owner = np.searchsorted(offsets, at, side="right") - 1
        at = at[succeeded[owner] & (at > offsets[owner])]
        parts["gaps"].append(np.maximum(stamps[at] - stamps[at - 1], 0) / 1e9)
    return Requests(**{name: np.concatenate(parts.pop(name)) for name in list(parts)})


def percentiles(requests: Requests) -> dict[str, Floats]:
    """Each latency that was measured, in ms, at every one of PERCENTS."""
    ok = requests.succeeded > 0
    samples = {
        "ttft_ms": (requests.first - requests.origin)[ok],
        "tpot_ms": requests.tpot[ok],
        "itl_ms": requests.gaps,
        "e2e_ms": (requests.last - requests.origin)[ok],
    }
    known = {name: np.sort(values[~np.isnan(values)]) for name, values in samples.items()}
    return {
        name: np.interp(PERCENTS / 100 * (values.size - 1), np.arange(values.size), values) * 1000
        for name, values in known.items()
        if values.size
    }


def waterfall(requests: Requests, rows: int) -> Requests:
    """At most `rows` requests, evenly spaced in order of arrival. Failures may take a quarter, however rare."""
    order = np.argsort(requests.origin, kind="stable")
    if order.size > rows:
        failures = evenly(np.flatnonzero(requests.failed[order]), max(1, rows // 4))
        order = order[np.union1d(failures, evenly(np.arange(order.size), rows - failures.size))]
    return Requests(**{name: getattr(requests, name)[order] for name in _KEPT}, gaps=np.empty(0))


def evenly(items: Sequence[int] | np.ndarray, most: int) -> np.ndarray:
    """At most `most` of them, the first and the last included."""
    return np.asarray(items, np.intp)[np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(np.intp)]


def timeline(requests: Requests, steps: int) -> dict[str, Floats]:
    """The stage in equal steps of time, whose middles are `at`."""
    ended = ~np.isnan(requests.end)
    if not ended.any():
        return {}
    begin = float(requests.start.min())
    edges = np.linspace(begin, max(float(requests.end[ended].max()), begin + _SHORTEST_S), steps + 1)
    ok = requests.succeeded > 0
    flowing = ~np.isnan(requests.tokens + requests.last)
    since = np.fmin(requests.first, requests.last)
    found = {
        "at": (edges[1:] + edges[:-1]) / 2,
        "in_flight": _per_second(
            edges, requests.start[ended], requests.end[ended], (requests.end - requests.start)[ended]
        ),
        "failed": np.histogram(requests.end[ended & (requests.failed > 0)], edges)[0].astype(np.float64),
    }
    if flowing[ok].all() and flowing.any():
        found["output_tokens_per_s"] = _per_second(
            edges, since[flowing], requests.last[flowing], requests.tokens[flowing]
        )
    for name, until in (("ttft", requests.first), ("e2e", requests.last)):
        known = ok & ~np.isnan(until - requests.origin)
        if known.any():
            step, waits = _step(edges, requests.origin[known]), (until - requests.origin)[known] * 1000
            counts, most = np.bincount(step, minlength=steps), np.full(steps, np.nan)
            np.fmax.at(most, step, waits)
            found[f"{name}_mean"] = np.bincount(step, waits, steps) / np.where(counts, counts, np.nan)
            found[f"{name}_max"] = most
    return found


def _step(edges: Floats, times: Floats) -> np.ndarray:
    return np.asarray(np.clip((times - edges[0]) / (edges[1] - edges[0]), 0, edges.size - 2), np.intp)


def _per_second(edges: Floats, begins: Floats, ends: Floats, amounts: Floats) -> Floats:
    """The rate in each step, with each amount spread evenly from its beginning to its end."""
    begins = np.minimum(begins, ends - _SHORTEST_S)
    rates, steps = amounts / (ends - begins), edges.size - 1
    so_far = np.zeros(steps)
    for times, sign in ((begins, 1), (ends, -1)):
        step = _step(edges, times)
        slope = np.bincount(step, rates, steps).cumsum()
        so_far += sign * (
            slope * (edges[1:] - edges[0]) - np.bincount(step, rates * (times - edges[0]), steps).cumsum()
        )
    return np.asarray(np.maximum(np.diff(so_far, prepend=0) / np.diff(edges), 0).round(4), np.float64)


def server_timeline(series: Mapping[str, tuple[np.ndarray, Floats]], points: int) -> dict[str, tuple[Floats, Floats]]:
    """Each of the server's series as seconds and values, averaged down to at most `points`."""
    found = {}
    for name, (times_ns, values) in series.items():
        if len(values):
            group = np.arange(len(values)) * min(points, len(values)) // len(values)
            sizes = np.bincount(group)
            found[name] = (np.bincount(group, times_ns) / sizes / 1e9, np.bincount(group, values) / sizes)
    return found
