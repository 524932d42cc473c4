"""Replaying the gate's rule over recorded values, as they are and with a slowdown put in."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tokenrig.errors import TokenrigError
from tokenrig.gate.daily import read_days
from tokenrig.gate.history.database import is_database
from tokenrig.gate.history.levels import gated_metrics
from tokenrig.gate.history.series import values_of
from tokenrig.gate.history.store import History
from tokenrig.gate.rule import DEFAULT_TOLERANCE, MIN_BASELINE_RUNS, NOISE_RUNS, Judgement, Metric, judge

WARM_UP_DAYS = 30


class Trial(NamedTuple):
    history: Sequence[float]
    runs: Sequence[float]  # the candidate, then what stands for its re-runs


class _Series(NamedTuple):
    name: str
    metric: Metric
    trials: Iterable[Trial]
    simulated: bool = False


@dataclass
class Tally:
    unchanged: Counter[str] = field(default_factory=Counter)
    slowed: Counter[str] = field(default_factory=Counter)
    runs: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.unchanged + other.unchanged, self.slowed + other.slowed, self.runs + other.runs)

    def rates(self) -> dict[str, Any]:
        trials = self.unchanged.total()
        return {
            "trials": trials,
            "false_alarm_rate": self.unchanged["regressed"] / trials,
            "detection_rate": self.slowed["regressed"] / trials,
            "inconclusive_rate": self.unchanged["inconclusive"] / trials,
            "mean_runs": self.runs / trials,
            "miss_rate": (self.slowed["pass"] + self.slowed["improved"]) / trials,
        }


def backtest(
    path: Path, slowdown: float, tolerance: float | None, max_runs: int, lower_is_better: bool
) -> dict[str, Any]:
    """What `tokenrig history backtest --json` prints. Without `tolerance`, a history's metrics keep their own."""
    try:
        is_history = is_database(path)
    except OSError as error:
        raise TokenrigError(f"{path}: cannot read it ({error.strerror}); check the file") from None
    if is_history:
        if lower_is_better:
            raise TokenrigError("--lower-is-better is for a CSV; a history knows each metric's direction: leave it out")
        series = _history_series(path, tolerance, max_runs)
        needed = f"a baseline of more than {MIN_BASELINE_RUNS} runs; record more"
    else:
        metric = Metric("value", not lower_is_better, tolerance or DEFAULT_TOLERANCE)
        series = [_Series(name, metric, daily_trials(days)) for name, days in read_days(path).items()]
        needed = f"more than {WARM_UP_DAYS} days, which serve as history; give a longer one"
    tallies = [(each, replay(each.metric, each.trials, slowdown, max_runs)) for each in series]
    if not (judged := [(each, tally) for each, tally in tallies if tally.runs]):
        raise TokenrigError(f"{path}: no series has {needed}")
    return sum((tally for _, tally in judged), Tally()).rates() | {
        "slowdown": slowdown,
        "max_runs": max_runs,
        "source": "history" if is_history else "csv",
        "simulated": any(each.simulated for each, _ in judged),
        "short_series": [each.name for each, tally in tallies if not tally.runs],
        "series": [{"name": each.name, "tolerance": each.metric.tolerance} | tally.rates() for each, tally in judged],
    }


def _history_series(path: Path, tolerance: float | None, max_runs: int) -> list[_Series]:
    with History.open(path) as history:
        return [
            _Series(
                f"{series.key.label} {name}",
                metric,
                commit_trials(values_of(series.serving(), name), max_runs),
                series.key.simulated,
            )
            for series in history.all_series()
            for name, metric in gated_metrics(series, tolerance).items()
        ]


def daily_trials(days: Sequence[Sequence[float]]) -> Iterator[Trial]:
    """The history is the first value of each earlier day, and a day has only as many re-runs as it has values."""
    firsts = [day[0] for day in days]
    for today in range(WARM_UP_DAYS, len(days)):
        yield Trial(firsts[max(0, today - NOISE_RUNS) : today], days[today])


def commit_trials(values: Sequence[float], max_runs: int) -> Iterator[Trial]:
    """With one value for each commit, the next commits stand in for re-runs."""
    for now in range(MIN_BASELINE_RUNS, len(values)):
        yield Trial(values[max(0, now - NOISE_RUNS) : now], values[now : now + max_runs])


def settle(metric: Metric, history: Sequence[float], runs: Sequence[float]) -> tuple[Judgement, int]:
    """The last judgement, and how many of `runs` it took."""
    used = 1
    while (judgement := judge(metric, history, runs[:used], used < len(runs))).verdict == "rerun":
        used += 1
    return judgement, used


def replay(metric: Metric, trials: Iterable[Trial], slowdown: float, max_runs: int) -> Tally:
    factor = 1 - slowdown if metric.higher_is_better else 1 + slowdown
    tally = Tally()
    for history, runs in trials:
        unchanged, used = settle(metric, history, runs[:max_runs])
        slowed, _ = settle(metric, history, [run * factor for run in runs[:max_runs]])
        tally.unchanged[unchanged.verdict] += 1
        tally.slowed[slowed.verdict] += 1
        tally.runs += used
    return tally
