"""One series as a chart: a panel for each metric, over the numbers of its runs."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from tokenrig.gate.history.levels import baseline_of, gated_metrics, known_metric, level_of
from tokenrig.gate.history.records import Accept, Entry
from tokenrig.gate.history.series import Series, values_of
from tokenrig.gate.rule import NOISE_RUNS, Metric
from tokenrig.gate.trend import change_points
from tokenrig.report.figures import figure
from tokenrig.report.page.frame import Chart, numbers

SHOWN_RUNS = 500

_STEP_RUNS = 20  # on each side of a step, to size it
_MARKS = {"regressed": ("bad", "cross"), "inconclusive": ("warn", "ring"), "improved": ("good", "dot")}
_Numbered = list[tuple[int, Entry]]


@dataclass(frozen=True)
class Step:
    metric: str
    number: int  # of the first run at the new level
    last_before: Entry
    first_after: Entry
    before: float
    after: float

    @property
    def change(self) -> str:
        return f"{self.after / self.before - 1:+.1%}" if self.before else "from zero"


def short_commit(entry: Entry) -> str:
    return (entry.commit or "")[:10]


def steps(series: Series) -> Iterator[Step]:
    for name in series.metric_names:
        runs = [(number, entry) for number, entry in _shown(series) if name in entry.metrics]
        values = [entry.metrics[name] for _, entry in runs]
        for (start, at), (_, end) in pairwise(pairwise([0, *change_points(values), len(values)])):
            before, after = median(values[start:at][-_STEP_RUNS:]), median(values[at:end][:_STEP_RUNS])
            yield Step(name, runs[at][0], runs[at - 1][1], runs[at][1], before, after)


def series_chart(series: Series, found: list[Step]) -> Chart:
    runs = _shown(series)
    baselines = list(_baselines(series, runs))
    first, last = runs[0], runs[-1]
    room = max(1, len(runs) / 50)
    gated = gated_metrics(series)
    accepts = [_accept_marks(series, accept) for accept in series.accepts if accept.at >= first[1].at]
    panels = []
    for name in series.metric_names:
        panels.append(panel := _panel(name, gated.get(name), runs, baselines, found))
        panel["series"] += [marks[name] for marks in accepts if name in marks]
    return {
        "x": {
            "title": f"Runs, from {first[1].at:%Y-%m-%d} to {last[1].at:%Y-%m-%d}",
            "range": [first[0] - room, last[0] + room],
        },
        "panels": panels,
        "height": 200,
    }


def _shown(series: Series) -> _Numbered:
    return list(enumerate(series.entries, 1))[-SHOWN_RUNS:]


def _baselines(series: Series, runs: _Numbered) -> Iterator[list[Entry]]:
    """The baseline that each run met."""
    moments = [accept.at for accept in series.accepts]
    passed, known = -1, Series(series.key, [], [])
    for _, entry in runs:
        if passed != (passed := bisect_right(moments, entry.at)):
            known = series.before(entry.at)
        yield known.baseline()
        known = Series(series.key, [*known.serving(), entry][-NOISE_RUNS:], known.accepts[-1:])


def _panel(
    name: str, gated: Metric | None, runs: _Numbered, baselines: list[list[Entry]], found: list[Step]
) -> dict[str, Any]:
    metric = gated or known_metric(name)
    x = [number for number, _ in runs]
    level = [baseline_of(metric, values_of(baseline, name)[-NOISE_RUNS:]) for baseline in baselines]
    drawn: list[dict[str, Any]] = []
    if any(level):
        drawn.append({"name": "baseline", "color": "muted", "x": x, "y": numbers(level)})
    if gated and any(level):
        label = f"tolerance ({gated.tolerance * 100:g}%)"
        for side in (1, -1):
            edge = numbers(each * (1 + side * gated.tolerated(each)) if each else None for each in level)
            drawn.append({"name": label, "color": "muted", "dash": True, "x": x, "y": edge})
    measured = [(number, entry) for number, entry in runs if name in entry.metrics]
    drawn.append({"name": "runs", "color": "c0", "small": True, **_points(name, measured)})
    if len(measured) == 1:
        drawn[-1]["points"] = "dot"
    for verdict, (color, mark) in _MARKS.items():
        if marked := [(number, entry) for number, entry in measured if entry.verdict == verdict]:
            drawn.append({"name": f"case {verdict}", "color": color, "points": mark, **_points(name, marked)})
    lines = [
        {"x": step.number - 0.5, "label": f"{short_commit(step.first_after)} {step.change}".strip(), "color": "text"}
        for step in found
        if step.metric == name
    ]
    unit = " ms" if metric and metric.is_time else ""
    title = name if gated else f"{name} (not gated)"
    return {"title": title, "y": {"unit": unit, "tight": True}, "series": drawn, "lines": lines}


def _points(name: str, runs: _Numbered) -> dict[str, Any]:
    return {
        "x": [number for number, _ in runs],
        "y": numbers(entry.metrics[name] for _, entry in runs),
        "hover": [
            f"{figure(entry.metrics[name])}, {entry.verdict}\n{entry.at:%Y-%m-%d %H:%M} UTC\n"
            f"{short_commit(entry)} {(entry.branch or '')[:60]}".strip()
            for _, entry in runs
        ],
    }


def _accept_marks(series: Series, accept: Accept) -> dict[str, dict[str, Any]]:
    """For each metric, a point at the accepted level, just after the last run before it."""
    x = bisect_right([entry.at for entry in series.entries], accept.at) + 0.5
    runs = [entry for entry in series.entries if entry.id in accept.runs]
    hover = f"accepted {accept.at:%Y-%m-%d}\n{accept.reason[:120]}"
    mark = {"name": "accepted", "color": "c3", "marks": ["dot"], "x": [x], "hover": [hover]}
    accepted = {name: level_of(runs, name) for name in series.metric_names}
    return {name: {**mark, "y": numbers([level])} for name, level in accepted.items() if level is not None}
