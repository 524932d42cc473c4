"""What the gate found. gate.json is a GateResult."""

from typing import Any, Literal

from msgspec import Struct

FORMAT = 1

Outcome = Literal[
    "pass",
    "improved",
    "regressed",
    "failed",
    "inconclusive",
    "no_baseline",
    "seeded",
    "skipped",
    "xfailed",
    "not_run",
]
MetricVerdict = Literal["pass", "improved", "regressed", "inconclusive", "no_baseline"]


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

    name: str
    before: float
    after: float


class CaseResult(Struct, kw_only=True):
    name: str
    test_id: str | None = None  # TensorRT-LLM's id for the case, where it has one
    outcome: Outcome
    reason: str = ""
    seconds: float = 0.0
    runs: list[str] = []  # run folders
    metrics: list[MetricResult] = []
    option_changes: list[OptionChange] = []
    server_changes: list[ServerChange] = []
    waiver: str | None = None  # the reason and place of the waiver that matched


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
    waivers: list[WaiverNote] = []
    verdict: Verdict
