"""One case against a baseline's server, in paired rounds."""

import signal
from pathlib import Path
from typing import Any

from tokenrig.analysis.verdict import FAILED, NO_ANSWER
from tokenrig.errors import TokenrigError
from tokenrig.gate import changes
from tokenrig.gate.cases import Case
from tokenrig.gate.folder import next_free
from tokenrig.gate.hard_rules import broken_rule, is_sound, load_text
from tokenrig.gate.results import CaseResult, MetricResult, MetricVerdict
from tokenrig.record.progress import View
from tokenrig.runner.compare import compare_plans
from tokenrig.runner.result import Run

_VERDICTS: dict[str, MetricVerdict] = {
    "same": "pass",
    "better": "improved",
    "worse": "regressed",
    "inconclusive": "inconclusive",
}


def judge_against(case: Case, folder: Path, view: View) -> CaseResult:
    assert case.baseline
    result = CaseResult(name=case.name, test_id=case.test_id, outcome="failed")
    out, labels = str(next_free(folder)), ("baseline", "candidate")
    try:
        compared = compare_plans(case.baseline, case.plan, view, tolerance=case.tolerance, out=out, labels=labels)
    except TokenrigError as error:
        result.reason = f"{error} (A is the baseline, B the candidate)"
        return result
    except (KeyboardInterrupt, SystemExit) as stop:  # the comparison took the signal; the gate must stop too
        signal.raise_signal(int(stop.code or 0) - 128 if isinstance(stop, SystemExit) else signal.SIGINT)
        raise
    found, verdict = compared.summary["comparison"], compared.summary["verdict"]
    if verdict["exit_code"] > NO_ANSWER:
        signal.raise_signal(verdict["exit_code"] - 128)
    runs = compared.runs()
    old, new = ([run for label, run in runs if label.startswith(side)] for side in "AB")
    result.runs = [str(run.path) for run in (*old, *new)]  # the last one is shown to the user
    result.reason = f"{verdict['text']} (A is the baseline, B the candidate.)"
    if broken := next(filter(None, (broken_rule(case, run.summary) for run in new)), None):
        result.reason = broken
        return result
    if verdict["exit_code"] != 2 and (verdict["exit_code"] != FAILED or found["verdict"] == "worse"):
        result.outcome = "inconclusive" if verdict["exit_code"] == NO_ANSWER else _VERDICTS[found["verdict"]]
    if result.outcome == "inconclusive" and not all(run.summary["complete"] for _, run in runs):
        return result  # the client broke down, so no metric was judged
    if old and new:
        result.option_changes = changes.option_changes(
            *(changes.server_options(side[0].manifest) for side in (old, new))
        )
    for load in found["loads"]:
        metrics = [_metric(load["load"], metric, found["rounds"]) for metric in load["metrics"]]
        result.metrics += metrics
        if any(metric.verdict == "regressed" for metric in metrics):
            before = [changes.server_metrics([stage]) for stage in _stages(old, load["load"])]
            where = f" at {load_text(load['load'])}" if found["loads"][1:] else ""
            result.server_changes += changes.server_changes(
                before, changes.server_metrics(_stages(new, load["load"])), where
            )
    return result


def _stages(runs: list[Run], load: dict[str, Any]) -> list[dict[str, Any]]:
    return [stage for run in runs for stage in run.summary["stages"] if stage["load"] == load and is_sound(stage)]


def _metric(load: dict[str, Any], metric: dict[str, Any], rounds: int) -> MetricResult:
    return MetricResult(
        load=load,
        metric=metric["metric"].replace("_ms.", "."),
        verdict=_VERDICTS[metric["verdict"]],
        baseline=metric["a"],
        value=metric["b"],
        samples=rounds,
        change=metric["change"],
        tolerance=metric["tolerance"],
    )
