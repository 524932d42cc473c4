"""The stored run under the clients' definitions. Times are in seconds, from when a request got its slot."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenrig.compat.bench_serve.options import Options, number
from tokenrig.record.reader import StoredRun

Floats = npt.NDArray[np.float64]
_COLUMNS = (
    *("conversation", "status", "kind", "message", "due_ns", "start_ns", "last_ns", "end_ns", "event_ns"),
    *("requested_input_tokens", "input_tokens", "output_tokens", "server_fields", "reply_text"),
)


@dataclass(slots=True)
class Outcome:
    index: int
    kind: str | None  # of failure
    error: str
    start: float
    queued: float
    events: Floats  # from `start`
    e2el: float
    input_tokens: int
    output_tokens: int
    decoded_per_iter: float
    text: str

    @property
    def ttft(self) -> float:
        """Without streaming, the first token is seen when the last one is."""
        return float(self.events[0]) if len(self.events) else self.e2el

    @property
    def tpot(self) -> float:
        if self.output_tokens <= 1:
            return 0.0
        if not len(self.events):
            return self.e2el / self.output_tokens
        return (self.e2el - self.ttft) / (self.output_tokens - 1)


class Figures:
    def __init__(self, run: StoredRun, options: Options, planned: int) -> None:
        self.run = run
        self.planned = planned
        self.all: list[Outcome] = []
        stage = next((stage for stage in run.stages if stage.index == 0), None)
        paced = options.args.self_timed or math.isfinite(options.args.request_rate)
        end = 0
        for batch in run.batches(0, _COLUMNS):
            for row in batch.to_pylist():
                self.all.append(_outcome(row, options))
                end = max(end, row["end_ns"] or 0)
        self.all.sort(key=lambda outcome: outcome.index)
        self.good = [outcome for outcome in self.all if outcome.kind is None]
        sent = [outcome for outcome in self.all if outcome.start]
        began = stage.start_ns / 1e9 if stage and paced else min((outcome.start for outcome in sent), default=0.0)
        if options.args.max_concurrency and not paced:  # every request was due at the start
            for outcome in sent:
                outcome.queued = outcome.start - began
        self.duration = max(end / 1e9 - began, 0.0)
        self.failed = planned - len(self.good)
        self.input_tokens = sum(outcome.input_tokens for outcome in self.good)
        self.output_tokens = sum(outcome.output_tokens for outcome in self.good)

    def per_second(self, count: float) -> float:
        return count / self.duration if self.duration else 0.0

    def sample_ms(self, metric: str) -> Floats:
        good = self.good
        if metric == "itl":
            return np.concatenate([np.empty(0), *(np.diff(outcome.events) for outcome in good)]) * 1000
        seconds = {
            "ttft": (outcome.ttft for outcome in good),
            "tpot": (outcome.tpot for outcome in good if outcome.output_tokens > 1),
            "e2el": (outcome.e2el for outcome in good),
            "client_queue_time": (outcome.queued for outcome in good),
            "e2el_including_client_queue": (outcome.queued + outcome.e2el for outcome in good),
        }
        return np.fromiter(seconds[metric], np.float64) * 1000

    def goodput(self, limits_ms: dict[str, float]) -> float | None:
        met = (all(getattr(each, name) * 1000 <= limit for name, limit in limits_ms.items()) for each in self.good)
        return self.per_second(sum(met)) if limits_ms else None

    def peaks(self) -> tuple[float, int]:
        """The most events, and the most requests, that touch any one whole second."""
        first = min((outcome.start for outcome in self.good), default=0.0)
        events: Counter[int] = Counter()
        requests: Counter[int] = Counter()
        for outcome in self.good:
            start = outcome.start - first
            events.update((start + outcome.events).astype(int).tolist())
            requests.update(range(int(start), int(start + outcome.e2el) + 1))
        return float(max(events.values(), default=0)), max(requests.values(), default=0)

    def counter_changes(self, prefix: str) -> dict[tuple[str, str], float]:
        """How much the server's counters grew, by the rest of their name and their `position` label."""
        pages = [page for page in self.run.server_pages(0) if page.whole]
        changes: dict[tuple[str, str], float] = {}
        for sign, page in zip((-1, 1), pages[:1] + pages[1:][-1:], strict=False):
            for series in page.series():
                if series.name.startswith(prefix) and series.name.endswith("_total"):
                    key = series.name.removeprefix(prefix).removesuffix("_total"), series.labels.get("position", "")
                    changes[key] = changes.get(key, 0.0) + sign * series.value
        return changes


def _outcome(row: dict[str, Any], options: Options) -> Outcome:
    start, succeeded = row["start_ns"] or 0, row["status"] == "succeeded"
    kind = None if succeeded else row["kind"] or row["status"]
    waited = options.args.max_concurrency and start and row["due_ns"]
    counted = row["input_tokens"] if options.vllm else None
    decoded = number(json.loads(row["server_fields"] or "{}").get("avg_decoded_tokens_per_iter"))
    return Outcome(
        index=row["conversation"],
        kind=kind,
        error="" if succeeded else f"{kind}: {row['message'] or 'no reply'}",
        start=start / 1e9,
        queued=max(start - row["due_ns"], 0) / 1e9 if waited else 0.0,
        events=(np.array(row["event_ns"], np.int64) - start) / 1e9,
        e2el=((row["last_ns"] or start) - start) / 1e9,
        input_tokens=counted or row["requested_input_tokens"] or 0,
        output_tokens=(row["output_tokens"] or 1) if succeeded else 0,
        decoded_per_iter=decoded if math.isfinite(decoded) else 0.0,
        text=row["reply_text"] or "",
    )
