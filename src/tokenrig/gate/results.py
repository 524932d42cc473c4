"""What the gate found. gate.json is a GateResult."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, get_args

from msgspec import Struct

FORMAT = 1

Outcome = Literal[
    "failed",
    "regressed",
    "inconclusive",
    "no_baseline",
    "not_run",
    "xfailed",
    "improved",
    "seeded",
    "skipped",
    "pass",
]
MetricVerdict = Literal["pass", "improved", "regressed", "inconclusive", "no_baseline"]
WaiverKind = Literal["skip", "xfail"]

WORST_FIRST: tuple[Outcome, ...] = get_args(Outcome)
FAILURES = ("failed", "regressed")
UNANSWERED = ("inconclusive", "no_baseline", "not_run")
PASSES = ("pass", "improved")

_Outcome = TypeVar("_Outcome", bound=Outcome)


def worst_of(outcomes: Iterable[_Outcome]) -> _Outcome:
    return min(outcomes, key=WORST_FIRST.index)


class MetricResult(Struct, kw_only=True):
    """One metric of one stage. Times are in milliseconds; the last four ratios are fractions."""

    load: dict[str, Any]  # as in summary.json, such as {"concurrency": 8}
    metric: str
    verdict: MetricVerdict
    baseline: float | None = None
    value: float | None = None
    samples: int = 0  # the earlier runs behind the baseline; with --against, the rounds
    change: float | None = None
    noise: float | None = None
    drift: float | None = None
    tolerance: float | None = None


class OptionChange(Struct):
    """A server option that differs from the baseline's. None means that it was not set."""

    key: str
    before: Any
    after: Any


class ServerChange(Struct):
    """A figure from the server's own metrics that moved along with a regression."""

    load: dict[str, Any]
    metric: str
    before: float
    after: float


class Waiver(Struct, frozen=True):
    kind: WaiverKind
    reason: str
    where: str  # FILE:LINE


class CaseResult(Struct, kw_only=True):
    name: str
    test_id: str | None = None  # TensorRT-LLM's id for the case, where it has one
    outcome: Outcome
    reason: str = ""
    duration_s: float = 0.0
    runs: list[str] = []  # run folders
    metrics: list[MetricResult] = []
    option_changes: list[OptionChange] = []
    server_changes: list[ServerChange] = []
    waiver: Waiver | None = None

    @property
    def has_drifted(self) -> bool:
        return any(metric.drift is not None for metric in self.metrics)


class WaiverNote(Struct):
    kind: Literal["stale", "expired", "unneeded"]
    text: str
    where: str


class Verdict(Struct):
    exit_code: int
    text: str


class GateResult(Struct, kw_only=True):
    format: int = FORMAT
    suite: str
    simulated: bool = False
    commit: str | None = None
    cases: list[CaseResult] = []
    waiver_notes: list[WaiverNote] = []
    verdict: Verdict

    @property
    def fails_outside_its_cases(self) -> bool:
        """As after an interruption past the last case, or with a history that cannot be written."""
        return bool(self.verdict.exit_code) and not any(case.outcome in FAILURES + UNANSWERED for case in self.cases)
