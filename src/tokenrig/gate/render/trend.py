"""The trend page: a history in one file that works offline."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tokenrig.gate.changes import option_changes
from tokenrig.gate.history.levels import Level, known_metric, levels
from tokenrig.gate.history.series import Series
from tokenrig.gate.render.history_text import LEVEL_HEADINGS, level_cells, setting
from tokenrig.gate.render.trend_charts import SHOWN_RUNS, Step, series_chart, short_commit, steps
from tokenrig.gate.render.words import option_change
from tokenrig.report.figures import figure
from tokenrig.report.page.frame import Cell, Opening, Section, Table, View, write_frame

_TONES = {"regressed": "bad", "inconclusive": "warn", "improved": "good"}


@dataclass(frozen=True)
class _Trend:
    series: Series
    label: str
    levels: dict[str, Level]
    steps: list[Step]

    @property
    def regressed(self) -> bool:
        last, accepts = self.series.entries[-1], self.series.accepts
        return last.verdict == "regressed" and not (accepts and last.id in accepts[-1].runs)

    @property
    def drifts(self) -> dict[str, float]:
        return {name: level.drift for name, level in self.levels.items() if level.drift is not None}


def write_trend(path: Path, subject: str, every: Iterable[Series]) -> None:
    """Each series needs a run with a metric."""
    shown = list(every)
    labels = [series.key.label for series in shown]
    trends = []
    for series, label in zip(shown, labels, strict=True):
        unique = label if labels.count(label) == 1 else f"{label} {series.key.id[:6]}"
        trends.append(_Trend(series, unique, levels(series), list(steps(series))))
    trends.sort(key=lambda trend: (not trend.regressed, not trend.drifts))
    write_frame(path, _opening(subject, trends), [_charts(trends), _changes(trends), _standing(trends)])


def _opening(subject: str, trends: list[_Trend]) -> Opening:
    regressed = [trend for trend in trends if trend.regressed]
    drifting = [trend for trend in trends if trend.drifts]
    unjudged = sum(all(level.baseline is None for level in trend.levels.values()) for trend in trends)
    if regressed:
        verdict = Cell(f"The latest run regressed in {len(regressed)} of {len(trends)} series", tone="bad")
    elif drifting:
        verdict = Cell(f"{len(drifting)} of {len(trends)} series drifted for the worse", tone="warn")
    elif unjudged:
        verdict = Cell(f"No baseline yet in {unjudged} of {len(trends)} series", tone="warn")
    else:
        verdict = Cell("No open regression, and no drift", tone="good")
    remarks = [("Regressed", ", ".join(trend.label for trend in regressed))] if regressed else []
    for trend in drifting:
        moved = ", ".join(f"{name} {change:+.1%}" for name, change in trend.drifts.items())
        remarks.append(("Drift", f"{trend.label}: {moved} since its baseline began"))
    flags = []
    if simulated := sum(trend.series.key.simulated for trend in trends):
        flags.append(Cell("SIMULATED", f"{simulated} of {len(trends)} series measured the simulator.", "warn"))
    return Opening("Trend", subject, verdict, flags, remarks=remarks)


def _charts(trends: list[_Trend]) -> Section:
    views = []
    for trend in trends:
        chart = series_chart(trend.series, trend.steps) | {"title": f"{trend.label} · {setting(trend.series.key)}"}
        total = len(trend.series.entries)
        note = f"The latest {SHOWN_RUNS} of {total:,} runs." if total > SHOWN_RUNS else ""
        views.append(View([chart], trend.label, note))
    return Section("Runs", "An upright line is a change of level, with its first commit. Drag to zoom.", views)


def _changes(trends: list[_Trend]) -> Section:
    events = sorted((event for trend in trends for event in _events(trend)), key=lambda event: event[0], reverse=True)
    rows = [[Cell(f"{at:%Y-%m-%d %H:%M}"), *cells] for at, cells in events]
    columns = [("", name) for name in ("When (UTC)", "Series", "Event", "Commits", "Detail")]
    return Section("Changes", table=Table(columns, rows, words=tuple(range(len(columns))), prose=True))


def _events(trend: _Trend) -> Iterator[tuple[datetime, list[Cell]]]:
    for accept in trend.series.accepts:
        yield accept.at, [Cell(trend.label), Cell("accepted"), Cell(""), Cell(accept.reason)]
    for step in trend.steps:
        metric = known_metric(step.metric)
        tone = "" if not metric else "good" if (step.after > step.before) == metric.higher_is_better else "bad"
        commits = "..".join(dict.fromkeys(filter(None, map(short_commit, (step.last_before, step.first_after)))))
        options = map(option_change, option_changes(step.last_before.server_options, step.first_after.server_options))
        detail = Cell("; ".join([f"{figure(step.before)} -> {figure(step.after)}", *options])[:500])
        event = Cell(f"{step.metric} {step.change}", tone=tone)
        yield step.first_after.at, [Cell(trend.label), event, Cell(commits), detail]


def _standing(trends: list[_Trend]) -> Section:
    rows = []
    for trend in trends:
        entries = trend.series.entries
        verdict = entries[-1].verdict
        last = Cell(verdict, tone=_TONES.get(verdict, ""))
        if verdict == "regressed" and not trend.regressed:
            last = Cell("accepted")
        start = [Cell(trend.label, setting(trend.series.key)), last, Cell(f"{len(entries):,}")]
        for name, level in trend.levels.items():
            *cells, drift = level_cells(level)
            rows.append([*start, Cell(name), *map(Cell, cells), Cell(drift, tone="warn" if level.drift else "")])
            start = [Cell("")] * len(start)
    names = ("Series", "Latest run", "Runs", "Metric", *map(str.capitalize, LEVEL_HEADINGS))
    note = "Times are in milliseconds. Noise is the deviation of one run."
    return Section("Baselines", note, table=Table([("", name) for name in names], rows, words=(0, 1, 3)))
