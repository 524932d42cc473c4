"""What fails a case whatever its speed, and which figures a stage owes."""

from collections.abc import Sequence

from tokenrig.analysis.distribution import Figures
from tokenrig.analysis.samples import CLIENT_RESOURCES
from tokenrig.analysis.verdict import FAILED
from tokenrig.gate.cases import Case
from tokenrig.gate.rule import Metric, metric_named
from tokenrig.plan.checks import parse_check
from tokenrig.plan.target import APIS_WITHOUT_TEXT
from tokenrig.wording import load_label


def value_of(metric: str, stage: Figures) -> float | None:
    return parse_check(f"{metric} < 1").value_in(stage)


def metrics_of(case: Case, stage: Figures) -> Sequence[Metric]:
    """The defaults follow from what was asked of the server, never from what it gave: a missing figure must fail."""
    if case.metrics:
        return case.metrics
    target, asked = case.plan.target, stage["requested_output_tokens"]
    if target.api in APIS_WITHOUT_TEXT:
        names = ["requests_per_s", "e2e.p50"]
    elif not target.stream:
        names = ["output_tokens_per_s", "e2e.p50"]
    else:
        one_token_each = asked is not None and asked <= stage["requests"]["succeeded"]
        names = ["output_tokens_per_s", "ttft.p50", *([] if one_token_each else ["tpot.p50"])]
    return [metric_named(name, case.tolerance) for name in names]


def is_sound(stage: Figures) -> bool:
    """Whether the client offered the load and timed it truly."""
    return bool(stage["valid"] and stage["complete"] and CLIENT_RESOURCES not in stage["failures"])


def distortion(stage: Figures) -> str:
    causes = (finding["seen"] for finding in stage["findings"] if finding.get("invalidates"))
    return str(next(causes, "the load was not offered")).rstrip(".")


def broken_rule(case: Case, summary: Figures) -> str | None:
    """The run's own verdict covers requests, checks, crashes, the output check and the KV cache transfer."""
    if summary["verdict"]["exit_code"] == FAILED:
        kinds = (item for stage in summary["stages"] for item in stage["failures"].items())
        examples = (f"{kind}: {failure['example']}" for kind, failure in kinds)
        detail = summary["ended"]["message"] or next(examples, None)
        return str(summary["verdict"]["text"]) + (f" ({detail})" if detail else "")
    for stage in filter(is_sound, summary["stages"]):
        missing = [metric.name for metric in metrics_of(case, stage) if value_of(metric.name, stage) is None]
        missing += [f"the figure of '{check['check']}'" for check in stage["checks"] if check["value"] is None]
        if missing:
            return f"The stage at {load_label(stage['load'])} did not measure {missing[0]}."
    return None
