"""One pass over a stage's records, keeping a few numbers for each request and none for each event."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenrig.analysis.distribution import Floats, Pool
from tokenrig.analysis.latencies import Integers, latencies_in, lists_in, numbers_in, values_in
from tokenrig.analysis.timeline import Timeline

DEADLINE = "deadline"
CLIENT_RESOURCES = "client_resources"

_OF_SENT = ("call", "due_ns", "start_ns", "end_ns", "send_lag_ns")
_OF_EVERY = ("conversation", "call", "origin_ns", "last_ns")
_GROUPS = ("workload", "model", "target")
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "requested_input_tokens", "requested_output_tokens")
_TIMES = ("first_answer_ns", "event_ns", "first_error_ns", "error_ns", "error_events")
_LABELS = ("status", "kind", "message", "input_source", "output_source", "new_connection")
COLUMNS = tuple(
    dict.fromkeys((*_OF_SENT, *_OF_EVERY, *_GROUPS, *_TOKENS, "hidden_tokens", "shared_tokens", *_TIMES, *_LABELS))
)

Mask = NDArray[np.bool_]


class Columns:
    """Named columns that grow by batches. NaN stands for what is not known."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, list[Floats]] = defaultdict(lambda: [np.empty(0)])

    def add(self, rows: Mask | slice, **columns: Floats) -> None:
        for name, values in columns.items():
            self._parts[name].append(values[rows])

    def __getitem__(self, name: str) -> Floats:
        if len(self._parts[name]) > 1:
            self._parts[name] = [np.concatenate(self._parts[name])]
        return self._parts[name][0]


class Samples:
    def __init__(self, batches: Iterable[pa.RecordBatch], start_ns: int = 0) -> None:
        self.statuses: Counter[str] = Counter()
        self.failures: dict[str, dict[str, Any]] = {}
        self.cancellations: dict[str, dict[str, Any]] = {}
        self.sources: dict[str, Counter[str]] = {"input": Counter(), "output": Counter()}
        self.new_connections = 0
        self.held_back = 0  # requests that waited for a cap
        self.labels: dict[str, dict[str, int]] = {name: {} for name in _GROUPS}  # the code of each name in a column
        self.every, self.sent, self.succeeded, self.cut = Columns(), Columns(), Columns(), Columns()
        self.gaps, self.least_gaps = Pool(), Pool()  # as measured, and less the bound of the event that ends each
        self.errors, self.later_errors = Pool(), Pool()  # timing-error bounds: of all events, and of all but the first
        # By when they arrived: the tokens that count in throughput, and the requests that succeeded or failed.
        self.tokens_in_time, self.successes_in_time, self.failures_in_time = (Timeline(start_ns) for _ in range(3))
        for batch in batches:
            self._add(batch)

    def _add(self, batch: pa.RecordBatch) -> None:
        status = values_in(batch, "status")
        self.statuses.update(status.tolist())
        succeeded, sent = status == "succeeded", status != "unsent"
        self.sent.add(sent, **{name: numbers_in(batch, name) for name in _OF_SENT})
        self.new_connections += int(values_in(batch, "new_connection")[sent].sum())
        for side, sources in self.sources.items():
            sources.update(source or "unknown" for source in values_in(batch, f"{side}_source")[succeeded])
        self.held_back += int((numbers_in(batch, "origin_ns") < numbers_in(batch, "start_ns")).sum())
        groups = {name: self._codes(batch, name) for name in _GROUPS}
        outcomes = {name: (status == name).astype(np.float64) for name in ("succeeded", "failed", "unsent")}
        times = {name: numbers_in(batch, name) for name in _OF_EVERY}
        self.every.add(slice(None), **groups, **outcomes, **times)
        own = (*_TOKENS, "shared_tokens", "call", "start_ns", "last_ns", "end_ns")
        self.succeeded.add(succeeded, **groups, **{name: numbers_in(batch, name) for name in own})
        events = self._add_timings(batch, succeeded)
        kinds = values_in(batch, "kind")
        cut = (status == "cancelled") & (kinds == DEADLINE)
        self._add_arrivals(batch, status, succeeded | cut)
        if not succeeded.all():
            messages = values_in(batch, "message")
            for outcome, tally in (("failed", self.failures), ("cancelled", self.cancellations)):
                for kind, message in zip(kinds[status == outcome], messages[status == outcome], strict=True):
                    entry = tally.setdefault(kind or "unknown", {"count": 0, "example": None})
                    entry.update(count=entry["count"] + 1, example=entry["example"] or message)
            tokens = numbers_in(batch, "output_tokens")
            delivered = np.where(np.isnan(tokens) & (events == 0), 0.0, tokens)
            self.cut.add(cut, output_tokens=delivered)

    def _add_arrivals(self, batch: pa.RecordBatch, status: NDArray[Any], counted: Mask) -> None:
        """A reply's tokens are spread evenly over its events."""
        stamps, offsets = lists_in(batch, "event_ns")
        events, ends = np.diff(offsets), numbers_in(batch, "end_ns")
        tokens = np.nan_to_num(numbers_in(batch, "output_tokens")) * counted
        self.tokens_in_time.add(stamps, np.repeat(tokens / np.maximum(events, 1), events))
        ended = ~np.isnan(ends)
        whole = ended & (events == 0)
        self.tokens_in_time.add(ends[whole], tokens[whole])
        self.successes_in_time.add(ends[ended & (status == "succeeded")])
        self.failures_in_time.add(ends[ended & (status == "failed")])

    def _codes(self, batch: pa.RecordBatch, name: str) -> Floats:
        if batch[name].null_count == len(batch):
            return np.full(len(batch), np.nan)
        codes = self.labels[name]
        return np.array([codes.setdefault(label, len(codes)) if label else np.nan for label in values_in(batch, name)])

    def _add_timings(self, batch: pa.RecordBatch, succeeded: Mask) -> Integers:
        """Returns each request's number of events."""
        stamps, offsets = lists_in(batch, "event_ns")
        events = np.diff(offsets)
        streamed = events > 0
        first_error = numbers_in(batch, "first_error_ns")
        bounds, bound_offsets = lists_in(batch, "error_ns")
        bounds_each = np.diff(bound_offsets)
        later_errors = np.zeros_like(stamps)
        later_errors[np.repeat(offsets[:-1], bounds_each) + lists_in(batch, "error_events")[0]] = bounds
        last_error = first_error.copy()
        last_error[events > 1] = later_errors[offsets[1:][events > 1] - 1]
        self.succeeded.add(
            succeeded,
            **latencies_in(batch)._asdict(),
            ttfa=np.where(streamed, numbers_in(batch, "first_answer_ns") - numbers_in(batch, "origin_ns"), np.nan),
            first_error=first_error,
            last_error=last_error,
            **_longest_gaps(stamps, offsets),
        )

        ends_a_gap = np.repeat(succeeded, events)
        ends_a_gap[offsets[:-1][streamed]] = False
        gaps = np.diff(stamps)[ends_a_gap[1:]]
        self.gaps.add(gaps)
        self.least_gaps.add(gaps - later_errors[ends_a_gap])

        bounds = bounds[np.repeat(succeeded, bounds_each)]
        self.errors.add(first_error[succeeded].astype(np.int64))
        for pool in (self.errors, self.later_errors):
            pool.add(bounds)
            pool.add_zeros(max(0, gaps.size - bounds.size))
        return events


def _longest_gaps(stamps: Integers, offsets: Integers) -> dict[str, Floats]:
    events = np.diff(offsets)
    longest, ends = np.full((2, len(events)), np.nan)
    if stamps.size:
        streamed = events > 0
        starts = offsets[:-1][streamed]
        gaps = np.diff(stamps, prepend=0)
        gaps[starts] = 0
        most = np.maximum.reduceat(gaps, starts)
        places = np.flatnonzero(gaps == np.repeat(most, events[streamed]))
        longest[streamed], ends[streamed] = most, stamps[places[np.searchsorted(places, starts)]]
    return {"longest_gap": np.where(events > 1, longest, np.nan), "longest_gap_end_ns": ends}
