"""What every output says about a case, as plain text."""

import json
from collections.abc import Iterator
from typing import Any

from tokenrig.gate.results import CaseResult, GateResult, MetricResult, OptionChange, WaiverNote
from tokenrig.gate.rule import metric_named
from tokenrig.report.figures import figure, latency
from tokenrig.report.text import clean
from tokenrig.wording import load_label

HEADINGS = ("load", "metric", "baseline", "value", "change", "noise", "samples", "verdict")
NUMBERS = range(2, 7)

_NOTE_KINDS = {"stale": "Stale waiver", "expired": "Expired waiver", "unneeded": "Waiver no longer needed"}


def subject(result: GateResult) -> str:
    return f"{result.suite} at {result.commit[:12]}" if result.commit else result.suite


def label(outcome: str) -> str:
    return outcome.replace("_", " ")


def headline(case: CaseResult) -> str:
    why = "; ".join(filter(None, (case.reason, case.waiver.reason if case.waiver else "")))
    return clean(f"{label(case.outcome)}: {why}" if why else label(case.outcome))


def metric_row(metric: MetricResult) -> list[str]:
    """The cells under HEADINGS."""
    amount = latency if metric_named(metric.metric).is_time else figure
    return [
        clean(load_label(metric.load), 40),
        clean(metric.metric, 40),
        amount(metric.baseline),
        amount(metric.value),
        _change(metric.change),
        "-" if metric.noise is None else f"{figure(metric.noise * 100)}%",
        str(metric.samples),
        label(metric.verdict),
    ]


def remarks(case: CaseResult) -> Iterator[str]:
    """Whatever helps to explain the outcome, a line each."""
    if case.waiver:
        yield clean(f"Waiver ({case.waiver.where}): {case.waiver.reason or case.waiver.kind.upper()}")
    for metric in case.metrics:
        if metric.drift is not None:
            where = f"{metric.metric} at {load_label(metric.load)}"
            yield clean(f"Drift: {where} is {_change(metric.drift)} from the accepted baseline")
    for option in case.option_changes:
        yield f"Option changed: {option_change(option)}"
    for moved in case.server_changes:
        where = f"{clean(moved.metric, 200)} at {load_label(moved.load)}"
        yield f"Moved in the server: {where}: {_reading(moved.before)} -> {_reading(moved.after)}"


def option_change(option: OptionChange) -> str:
    return f"{clean(option.key, 200)}: {_setting(option.before)} -> {_setting(option.after)}"


def waiver_line(note: WaiverNote) -> str:
    return clean(f"{_NOTE_KINDS[note.kind]} ({note.where}): {note.text}")


def _change(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:+.1%}" if share < 9.9 else f"x{figure(share + 1)}"


def _setting(value: Any) -> str:
    if value is None:
        return "(not set)"
    return clean(value if isinstance(value, str) and value else json.dumps(value, default=str), 200)


def _reading(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
