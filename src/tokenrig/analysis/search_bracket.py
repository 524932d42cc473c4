"""Where the boundary lies, given the trials so far, and which load to try next."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from tokenrig.plan.search import Search

_ATTEMPTS = 2


class Effort(IntEnum):
    BRACKET = 0
    NARROW = 1
    CONFIRM = 2


@dataclass(frozen=True)
class Step:
    value: float
    effort: Effort


@dataclass(frozen=True)
class Trial:
    value: float
    overloaded: bool | None  # None: it gave no answer
    broken: str | None = None  # if it is not overloaded, this is a check that needs more load
    close: bool = False  # the load held, but a percentile's interval reaches past its limit
    doubt: str | None = None  # why it gave no answer


@dataclass(frozen=True)
class Bracket:
    holds: float | None  # the highest load that is not too much, under the other two
    breaks: float | None  # the lowest that is too much
    blocked: float | None  # the lowest that gave no answer, however often it was tried
    answers: dict[float, Trial]  # the last answer at each load, which is also the longest

    @property
    def ceiling(self) -> float | None:
        return min(filter(None, (self.breaks, self.blocked)), default=None)


def bracket_of(trials: Sequence[Trial]) -> Bracket:
    answers = {trial.value: trial for trial in trials if trial.overloaded is not None}
    attempts = Counter(trial.value for trial in trials if trial.value not in answers)
    breaks = min((value for value, trial in answers.items() if trial.overloaded), default=None)
    blocked = min((value for value, count in attempts.items() if count >= _ATTEMPTS), default=None)
    ceiling = min(breaks or math.inf, blocked or math.inf)
    return Bracket(max((value for value in answers if value < ceiling), default=None), breaks, blocked, answers)


def is_tight(search: Search, low: float, high: float) -> bool:
    return high - low <= (1 if search.vary == "concurrency" else low * search.precision)


def next_step(search: Search, history: Sequence[tuple[Step, Trial]]) -> Step | None:
    """None once no further trial would improve the answer."""
    if not history:
        return Step(search.first, Effort.BRACKET)
    steps = [step for step, _ in history]
    if history[-1][1].overloaded is None and steps.count(steps[-1]) < _ATTEMPTS:
        return steps[-1]
    bracket = bracket_of([trial for _, trial in history])
    low, high = bracket.holds, bracket.ceiling
    if low and high and not is_tight(search, low, high):
        return Step(_between(search, low, high), Effort.NARROW)
    if low and not high and low < search.highest:
        return Step(min(2 * low, search.highest), Effort.BRACKET)
    if high and not low and bracket.breaks == high > search.lowest:
        return Step(max(search.typed(high / 2), search.lowest), Effort.BRACKET)
    # One hiccup can fail a trial, and a short one can miss a tail or a slowly growing queue.
    doubtful = [high] if high == bracket.breaks else []
    if low and (search.vary == "rate" or bracket.answers[low].close):
        doubtful.append(low)
    again = (Step(value, Effort.CONFIRM) for value in doubtful if value)
    return next((step for step in again if step not in steps), None)


def _between(search: Search, low: float, high: float) -> float:
    if search.vary == "concurrency":
        return (low + high) // 2
    digits = 1 + math.ceil(-math.log10(search.precision))
    return float(f"{math.sqrt(low * high):.{max(3, digits)}g}")
