"""Running figures for the live view."""

from collections import Counter, deque
from typing import Any

from tokenrig.load.messages import Report
from tokenrig.record.model import RequestRecord
from tokenrig.record.progress import Progress

_WINDOW_NS = 10_000_000_000
_MOST_SAMPLES = 500


class Tally:
    def __init__(self, stage: int, stages: int | None, load: dict[str, Any], planned: int | None, start_ns: int):
        self._stage, self._stages, self._load, self._planned, self._start_ns = stage, stages, load, planned, start_ns
        self._succeeded = 0
        self._failures: Counter[str] = Counter()
        self._latest: dict[int, tuple[int, int | None]] = {}
        self._recent: deque[tuple[int, int, int]] = deque()  # when, requests, tokens
        self._samples: deque[tuple[int, float | None, float | None, float]] = deque(maxlen=_MOST_SAMPLES)

    def add(self, worker: int, report: Report, now: int) -> None:
        self._latest[worker] = report.in_flight, report.waiting_since_ns
        good = [record for record in report.records if record.status == "succeeded"]
        self._succeeded += len(good)
        self._failures.update(record.kind or "" for record in report.records if record.status == "failed")
        self._recent.append((now, len(good), sum(record.output_tokens or 0 for record in good)))
        self._samples.extend((now, *_latencies_ms(record)) for record in good[-_MOST_SAMPLES // 10 :])

    def progress(self, now: int) -> Progress:
        for window in (self._recent, self._samples):
            while window and window[0][0] < now - _WINDOW_NS:
                window.popleft()
        span_s = max(min(now - self._start_ns, _WINDOW_NS), 1) / 1e9
        waits = [since for _, since in self._latest.values() if since is not None]
        return Progress(
            stage=self._stage,
            stages=self._stages,
            load=self._load,
            elapsed_s=max(0, now - self._start_ns) / 1e9,
            planned=self._planned,
            succeeded=self._succeeded,
            failures=dict(self._failures),
            in_flight=sum(in_flight for in_flight, _ in self._latest.values()),
            oldest_wait_s=(now - min(waits)) / 1e9 if waits else None,
            requests_per_s=sum(entry[1] for entry in self._recent) / span_s,
            output_tokens_per_s=sum(entry[2] for entry in self._recent) / span_s or None,
            ttft_ms=_middle_and_tail([sample[1] for sample in self._samples]),
            tpot_ms=_middle_and_tail([sample[2] for sample in self._samples]),
            e2e_ms=_middle_and_tail([sample[3] for sample in self._samples]),
        )


def _latencies_ms(record: RequestRecord) -> tuple[float | None, float | None, float]:
    events, origin = record.event_ns, record.origin_ns or 0
    later_tokens = (record.output_tokens or 0) - (record.hidden_tokens or 0) - 1
    ttft = (events[0] - origin) / 1e6 if events else None
    tpot = (events[-1] - events[0]) / later_tokens / 1e6 if len(events) > 1 and later_tokens > 0 else None
    return ttft, tpot, ((record.last_ns or origin) - origin) / 1e6


def _middle_and_tail(values: list[float | None]) -> tuple[float, float] | None:
    known = sorted(value for value in values if value is not None)
    return (known[len(known) // 2], known[int(len(known) * 0.99)]) if known else None
