"""Circuit breakers: JMESPath expressions over finished requests, which end the load."""

from collections import deque
from typing import Any

import jmespath
from jmespath.parser import ParsedResult

from tokenrig.compat.inference_perf.config import CircuitBreaker, Config, Trigger
from tokenrig.compat.inference_perf.reports.failures import error_of
from tokenrig.errors import TokenrigError
from tokenrig.load.messages import Report
from tokenrig.record.model import RequestRecord, StageRecord

MAX_EXPRESSION = 1000


class Breakers:
    """A watcher. Once open, a breaker stays open."""

    def __init__(self, config: Config, first_stage: int) -> None:
        defined = {breaker.name: breaker for breaker in config.circuit_breakers or ()}
        if unknown := [name for name in config.load.circuit_breakers if name not in defined]:
            raise TokenrigError(f"load.circuit_breakers: {unknown[0][:60]!r} is not in circuit_breakers; define it")
        enabled = [defined[name] for name in config.load.circuit_breakers]
        self._breakers = [_Breaker(breaker) for breaker in enabled]
        self._first_stage = first_stage
        texts = " ".join(text for each in enabled for text in (*each.metrics.matches, *each.metrics.rules))
        self.needs_text = "request_data" in texts or "response_data" in texts
        self.open: str | None = None

    def observe(self, worker: int, report: Report) -> None:
        for record in report.records if self._breakers else ():
            if record.status in ("succeeded", "failed") and not self.open:
                seen, at_s = _as_theirs(record, self._first_stage), (record.end_ns or 0) / 1e9
                self.open = next((each.name for each in self._breakers if each.trips(seen, at_s)), None)

    def says_stop(self, stage: StageRecord, now: int) -> bool:
        return self.open is not None


class _Breaker:
    def __init__(self, config: CircuitBreaker) -> None:
        self.name = config.name or "unnamed"
        self._matches = [_compiled(text, self.name) for text in config.metrics.matches]
        self._rules = [_compiled(text, self.name) for text in config.metrics.rules]
        self._counts = [_Count(trigger) for trigger in config.triggers]

    def trips(self, record: dict[str, Any], at_s: float) -> bool:
        if not _any_holds(self._matches, record):
            return False
        hit = not self._rules or _any_holds(self._rules, record)
        return any(count.fires(hit, at_s) for count in self._counts)


class _Count:
    def __init__(self, trigger: Trigger) -> None:
        self._trigger = trigger
        self._hits = 0
        self._window: deque[tuple[float, bool]] = deque()

    def fires(self, hit: bool, at_s: float) -> bool:
        trigger = self._trigger
        if trigger.type == "consecutive":
            self._hits = self._hits + 1 if hit else 0
            return self._hits >= trigger.threshold
        self._window.append((at_s, hit))
        self._hits += hit
        while self._window[0][0] < at_s - (trigger.window_sec or 0):
            self._hits -= self._window.popleft()[1]
        return len(self._window) >= trigger.min_samples and self._hits / len(self._window) >= trigger.threshold


def _compiled(text: str, name: str) -> ParsedResult:
    place = f"circuit breaker {name[:60]!r}"
    if len(text) > MAX_EXPRESSION:
        raise TokenrigError(f"{place}: an expression can have at most {MAX_EXPRESSION} characters; shorten it")
    try:
        return jmespath.compile(text)
    except (ValueError, RecursionError):
        raise TokenrigError(f"{place}: {text[:60]!r} is not JMESPath; write one such as error.error_type") from None


def _any_holds(expressions: list[ParsedResult], record: dict[str, Any]) -> bool:
    for expression in expressions:
        try:
            if expression.search(record):
                return True
        except (ValueError, TypeError, RecursionError):
            continue  # such as a function of a key that this record lacks
    return False


def _as_theirs(record: RequestRecord, first_stage: int) -> dict[str, Any]:
    times = {"scheduled_time": record.due_ns or record.start_ns, "start_time": record.start_ns}
    times["end_time"] = record.end_ns
    events = [at / 1e9 for at in record.event_ns]
    response = {"output_tokens": record.output_tokens, "chunk_times": events, "output_token_times": events}
    return {
        "stage_id": record.stage - first_stage,
        **{name: at / 1e9 for name, at in times.items() if at is not None},
        "request_data": record.request_body,
        "response_data": record.reply_text,
        "info": {
            "input_tokens": record.input_tokens,
            "request_metrics": {"text": {"input_tokens": record.input_tokens}},
            "response_metrics": response,
            "lora_adapter": record.model,
        },
        "error": error_of(record)._asdict() if record.status == "failed" else None,
    }
