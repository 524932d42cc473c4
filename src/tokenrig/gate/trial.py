"""One case against its history: hard rules first, then the rule, with its re-runs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from tokenrig.analysis.transfer import UNPROVEN
from tokenrig.errors import TokenrigError
from tokenrig.gate import changes
from tokenrig.gate.cases import Case
from tokenrig.gate.folder import Done, next_free
from tokenrig.gate.hard_rules import broken_rule, distortion, is_sound, load_text, metrics_of
from tokenrig.gate.history import Entry, EntryVerdict, History
from tokenrig.gate.identity import stage_keys
from tokenrig.gate.options import Options
from tokenrig.gate.results import CaseResult, MetricResult, Outcome
from tokenrig.gate.rule import LEVEL_RUNS, MIN_BASELINE_RUNS
from tokenrig.gate.servers import Servers
from tokenrig.gate.stage_trial import StageTrial
from tokenrig.record.progress import View
from tokenrig.runner.result import Run
from tokenrig.runner.run import finished
from tokenrig.runner.session import open_session
from tokenrig.runner.signals import Signals

MOST_INVALID_RUNS = 4
_WORST_FIRST = ("regressed", "inconclusive", "no_baseline", "improved", "pass")
_MOST_NAMED = 3


@dataclass
class Bench:
    """What all the cases of a gate share."""

    options: Options
    view: View
    signals: Signals
    servers: Servers
    history: History | None
    branch: str | None


@dataclass
class Trial:
    case: Case
    bench: Bench
    folder: Path
    runs: list[Run] = field(default_factory=list)
    stages: list[StageTrial] = field(default_factory=list)

    def hold(self) -> Done:
        try:
            ending = self._run_until_settled()
            last = self.runs[-1].summary
            is_healthy = last["complete"] and not any(stage["requests"]["failed"] for stage in last["stages"])
        except TokenrigError as error:
            ending, is_healthy = ("failed", str(error)), False
        if not is_healthy:
            self.bench.servers.stop()  # the next case must not inherit a server in doubt
        return Done(self._result(*ending)) if ending else self._judged()

    def _run_until_settled(self) -> tuple[Outcome, str] | None:
        """The outcome and its reason, if it does not rest on the metrics."""
        wanted = None
        while wanted != 0:
            run = self._measure(wanted)
            summary = run.summary
            if reason := broken_rule(self.case, summary):
                return "failed", reason
            if not summary["complete"] or (run.exit_code and all(map(is_sound, summary["stages"]))):
                return "inconclusive", summary["verdict"]["text"]
            self._take(run)
            wanted = max((number for number, stage in enumerate(self.stages, 1) if _needs_a_run(stage)), default=0)
            if wanted:
                stage = self.stages[wanted - 1]
                why = "its result is in doubt" if is_sound(summary["stages"][wanted - 1]) else "the client distorted it"
                self.bench.view.note(f"Running {load_text(stage.load)} again, as {why}.")
        return None

    def _measure(self, count: int | None) -> Run:
        """The first `count` stages. A re-run starts from the first too, so that each meets the server as it did."""
        bench = self.bench
        bench.signals.saving = bool(bench.signals.reason())
        if bench.signals.reason():
            raise KeyboardInterrupt
        running = bench.servers.serving(self.case.plan)
        plan = self.case.plan.model_copy(update={"out": str(next_free(self.folder))})
        with open_session(plan, bench.view, bench.signals, running=running) as session:
            stages = session.stages[:count]
            del session.manifest.stages[len(stages) :]
            session.warm_up(stages[0])
            for stage in stages[:-1]:
                session.measure(stage)
                session.rest(stage.pause)
            session.measure(stages[-1])
        self.runs.append(finished(session, bench.view))
        return self.runs[-1]

    def _take(self, run: Run) -> None:
        figures, history = run.summary["stages"], self.bench.history
        self.stages = self.stages or [
            StageTrial(key, stage["load"], history.baseline(key) if history else [])
            for key, stage in zip(stage_keys(self.case, run), figures, strict=True)
        ]
        for trial, stage in zip(self.stages, figures, strict=False):
            if not _needs_a_run(trial):
                continue
            if is_sound(stage):
                trial.add(stage, list(metrics_of(self.case, stage)), self.case.max_runs)
            else:
                trial.distortions.append(distortion(stage))

    def _judged(self) -> Done:
        options = self.bench.options
        results = [stage.results() for stage in self.stages]
        verdicts = [_worst(each.verdict for each in found) if found else "inconclusive" for found in results]
        worst = _worst(verdicts)
        result = self._result(cast(Outcome, worst), "")
        result.metrics = [each for found in results for each in found]
        result.reason = self._reason(worst, result.metrics)
        if worst == "no_baseline" and options.record:
            result.outcome = "seeded"
        settings = changes.server_options(self.runs[0].manifest)
        if latest := next((stage.baseline[-1] for stage in self.stages if stage.baseline), None):
            result.option_changes = changes.option_changes(latest.server_options, settings)
        entries = []
        for stage, verdict in zip(self.stages, verdicts, strict=True):
            served = changes.server_metrics(stage.runs)
            if verdict == "regressed":
                earlier = [entry.server_metrics for entry in stage.baseline[-LEVEL_RUNS:]]
                where = f" at {load_text(stage.load)}" if self.stages[1:] else ""
                result.server_changes += changes.server_changes(earlier, served, where)
            if options.record and stage.runs:
                # A build that regressed in one stage is no baseline for any.
                mark = worst if worst == "regressed" else "seeded" if verdict == "no_baseline" else verdict
                entry = Entry(
                    key=stage.key,
                    verdict=cast(EntryVerdict, mark),
                    metrics=stage.medians(),
                    commit=options.commit,
                    branch=self.bench.branch,
                    server_options=settings,
                    server_metrics=served,
                    run=str(self.runs[-1].path),
                )
                entries.append(entry)
        return Done(result, entries)

    def _reason(self, worst: str, metrics: list[MetricResult]) -> str:
        named = _named_changes([each for each in metrics if each.verdict == worst], bool(self.stages[1:]))
        if worst == "no_baseline":
            reason = self._why_no_baseline()
        elif worst == "inconclusive" and (stage := next((s for s in self.stages if not s.is_settled), None)):
            count, cause = len(stage.distortions), stage.distortions[-1]
            reason = f"The client distorted {count} runs at {load_text(stage.load)}: {cause}."
        elif worst == "inconclusive":
            reason = f"Too noisy to call: {named}. Use longer stages, a quieter machine or a wider tolerance."
        else:
            reason = "" if worst == "pass" else f"{named}."
        findings = (finding for stage in self.runs[-1].summary["stages"] for finding in stage["findings"])
        unproven = next((finding["seen"] for finding in findings if finding["kind"] == UNPROVEN), "")
        return f"{reason} {unproven}".strip()

    def _why_no_baseline(self) -> str:
        options, history = self.bench.options, self.bench.history
        if not history:
            missing = f"There is no history at {options.history}" if options.history else "No history was given"
            return f"{missing}; start one with --history FILE --record, or use --against."
        stage, metric, samples = next(
            (stage, metric.name, judged.samples)
            for stage in self.stages
            for metric, judged in stage.judged.items()
            if judged.verdict == "no_baseline"
        )
        near = [] if stage.baseline else history.near_misses(stage.key)
        unlike = f" The nearest series differs: {near[0]}." if near else ""
        if options.record:
            return f"Recorded run {samples + 1} of the {MIN_BASELINE_RUNS} that a baseline needs.{unlike}"
        return (
            f"The history has {samples} of the {MIN_BASELINE_RUNS} runs that {metric} at {load_text(stage.load)} "
            f"needs; --record adds one.{unlike}"
        )

    def _result(self, outcome: Outcome, reason: str) -> CaseResult:
        runs = [str(run.path) for run in self.runs]
        return CaseResult(name=self.case.name, test_id=self.case.test_id, outcome=outcome, reason=reason, runs=runs)


def _named_changes(metrics: list[MetricResult], with_load: bool) -> str:
    largest = sorted((each for each in metrics if each.change is not None), key=lambda each: -abs(each.change or 0))
    words = [f"{each.metric} {each.change:+.1%}" + f" at {load_text(each.load)}" * with_load for each in largest]
    return ", ".join(words[:_MOST_NAMED]) + f" and {len(words) - _MOST_NAMED} more" * bool(words[_MOST_NAMED:])


def _needs_a_run(stage: StageTrial) -> bool:
    return not stage.is_settled and len(stage.distortions) < MOST_INVALID_RUNS


def _worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=_WORST_FIRST.index)
