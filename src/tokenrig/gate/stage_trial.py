"""One stage of a case on trial: its runs so far, against its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from tokenrig.analysis.distribution import Figures
from tokenrig.gate.hard_rules import value_of
from tokenrig.gate.history.records import CaseKey, Entry
from tokenrig.gate.history.series import values_of
from tokenrig.gate.results import MetricResult, MetricVerdict, worst_of
from tokenrig.gate.rule import Judgement, Metric, judge
from tokenrig.gate.trend import drift

MOST_INVALID_RUNS = 4

# Recorded whether or not they are judged, so that a baseline is there when a suite comes to judge them.
_ALWAYS_RECORDED = (
    "output_tokens_per_s",
    "requests_per_s",
    *(f"{latency}.{statistic}" for latency in ("ttft", "tpot", "e2e") for statistic in ("p50", "p99")),
)


@dataclass
class StageTrial:
    key: CaseKey
    load: Figures
    baseline: list[Entry]
    runs: list[Figures] = field(default_factory=list)  # the summaries of its sound runs
    distortions: list[str] = field(default_factory=list)  # one for each of the others
    judged: dict[Metric, Judgement] = field(default_factory=dict)

    @property
    def is_settled(self) -> bool:
        return bool(self.runs) and all(each.verdict != "rerun" for each in self.judged.values())

    @property
    def needs_a_run(self) -> bool:
        return not self.is_settled and len(self.distortions) < MOST_INVALID_RUNS

    @property
    def verdict(self) -> MetricVerdict:
        return worst_of(each.verdict for each in self.results()) if self.judged else "inconclusive"

    def add(self, stage: Figures, metrics: Sequence[Metric], max_runs: int) -> None:
        """A metric that has its verdict keeps it, since every further look would add false alarms."""
        self.runs.append(stage)
        for metric in metrics:
            if metric not in self.judged or self.judged[metric].verdict == "rerun":
                history = values_of(self.baseline, metric.name)
                self.judged[metric] = judge(metric, history, self._values(metric.name), len(self.runs) < max_runs)

    def results(self) -> list[MetricResult]:
        return [
            MetricResult(
                load=self.load,
                metric=metric.name,
                verdict="inconclusive" if judged.verdict == "rerun" else judged.verdict,
                baseline=judged.baseline,
                value=judged.value,
                samples=judged.samples,
                change=judged.change,
                noise=judged.noise,
                drift=drift(metric, values_of(self.baseline, metric.name)),
                tolerance=metric.tolerance,
            )
            for metric, judged in self.judged.items()
        ]

    def medians(self) -> dict[str, float]:
        names = dict.fromkeys((*(metric.name for metric in self.judged), *_ALWAYS_RECORDED))
        return {name: median(values) for name in names if (values := self._values(name))}

    def _values(self, name: str) -> list[float]:
        return [value for stage in self.runs if (value := value_of(name, stage)) is not None]
