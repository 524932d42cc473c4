"""The grammar of checks, such as `ttft.p99 < 500ms`."""

import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tokenrig.plan.values import not_a_switch, parse_seconds
from tokenrig.wording import suggestion

LATENCIES = ("ttft", "ttfa", "itl", "tpot", "e2e", "send_lag", "conversation")
OF_A_REQUEST = ("ttft", "ttfa", "tpot", "e2e")
STATISTICS = ("mean", "min", "p50", "p90", "p95", "p99", "max")
RATES = ("requests_per_s", "input_tokens_per_s", "output_tokens_per_s", "output_tokens_per_s_per_user", "goodput_per_s")
SHARES = ("error_rate", "goodput")
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NESTED = {
    "goodput": ("goodput", "share"),
    "goodput_per_s": ("goodput", "requests_per_s"),
    "conversation_ms": ("conversations", "latency_ms"),
}
_MAX_LENGTH = 200
_CHECK = re.compile(r"([\w.]+) *(<=|>=|<|>) *(.+)")
_NUMBER = re.compile(r"([0-9]{0,20}\.?[0-9]{1,20}(?:e[-+]?[0-9]{1,2})?) ?(%?)")


@dataclass(frozen=True)
class Check:
    text: str
    path: tuple[str, ...]  # where the figure is in a stage's summary
    comparison: str
    limit: float  # in that figure's unit

    @property
    def is_time(self) -> bool:
        return any(key.endswith("_ms") for key in self.path)

    @property
    def is_share(self) -> bool:
        return self.path in map(_path, SHARES)

    def value_in(self, stage: Mapping[str, Any]) -> float | None:
        value: Any = stage
        for key in self.path:
            value = (value or {}).get(key)
        return value if isinstance(value, int | float) else None

    def holds_for(self, value: float) -> bool:
        return COMPARISONS[self.comparison](value, self.limit)


def _path(name: str) -> tuple[str, ...]:
    return _NESTED.get(name, (name,))


def _split(text: str) -> re.Match[str] | None:
    return _CHECK.fullmatch(" ".join(text.split())) if len(text) <= _MAX_LENGTH else None


def _milliseconds(metric: str, limit: str) -> float:
    """A bare time is in seconds, except after a name that itself says ms."""
    in_ms = metric.endswith("_ms") and _NUMBER.fullmatch(limit)
    return _plain_number(limit) if in_ms else round(parse_seconds(limit) * 1000, 9)


def parse_request_limit(text: str) -> Check:
    """A limit of goodput, which each request meets or misses: `ttft < 500ms`."""
    match = _split(text)
    if not match or match[2] not in ("<", "<="):
        raise ValueError("expected a latency, < or <=, and a time, in quotes: 'ttft < 500ms'")
    metric, comparison, limit = match.groups()
    if (latency := metric.removesuffix("_ms")) not in OF_A_REQUEST:
        raise ValueError(f"a limit for each request is on one of {', '.join(OF_A_REQUEST)}, with no statistic")
    return Check(match[0], (f"{latency}_ms",), comparison, _milliseconds(metric, limit))


def parse_check(text: str) -> Check:
    match = _split(text)
    if not match:
        raise ValueError("expected METRIC, one of < <= > >=, and a limit, in quotes: 'ttft.p99 < 500ms'")
    figure, comparison, limit = match.groups()
    metric, _, statistic = figure.partition(".")
    latency = metric.removesuffix("_ms")
    if latency in LATENCIES:
        statistic = "p50" if statistic == "median" else statistic
        if statistic not in STATISTICS:
            raise ValueError(f"{latency} needs one of {', '.join(STATISTICS)}, as in {latency}.p99")
        return Check(match[0], (*_path(f"{latency}_ms"), statistic), comparison, _milliseconds(metric, limit))
    if metric in RATES + SHARES:
        if statistic:
            raise ValueError(f"{metric} is one figure for a stage; remove '.{statistic}'")
        value = parse_share(limit) if metric in SHARES else _plain_number(limit)
        return Check(match[0], _path(metric), comparison, value)
    raise ValueError(f"unknown metric '{metric}'; {suggestion(metric, LATENCIES + RATES + SHARES)}")


def _plain_number(text: str) -> float:
    match = _NUMBER.fullmatch(text.strip())
    if not match or match[2]:
        raise ValueError("expected a plain number as the limit")
    return float(match[1])


def parse_share(text: str) -> float:
    """Read "0.5%" or "0.005"."""
    match = _NUMBER.fullmatch(text.strip())
    # In floats 99.9 / 100 is over 999 / 1000, and a figure just at its limit would miss it.
    if not match or (share := float(Decimal(match[1]) / (100 if match[2] else 1))) > 1:
        raise ValueError("expected a share such as 0.5% or 0.005")
    return share


def parse_change(text: str) -> float:
    """A tolerance or a slowdown: a share that is neither nothing nor all."""
    with suppress(ValueError):
        if 0 < (share := parse_share(text)) < 1:
            return share
    raise ValueError("expected a percentage over 0% and under 100%, such as 5%")


def share_or_percent(value: Any) -> Any:
    """Lets a plan's number be written as a percentage."""
    return parse_share(value) if isinstance(value, str) else not_a_switch(value)


def allowed_failures(setting: int | str, finished: int) -> float:
    """How many of `finished` requests may fail under `max_failures`, which is a count or a percentage."""
    return setting if isinstance(setting, int) else round(parse_share(setting) * finished, 6)
