"""A comparison's own sections."""

from tokenrig.analysis.distribution import Figures
from tokenrig.report.comparison import change, metric_rows
from tokenrig.report.page.frame import Cell, Chart, Section, Table, View
from tokenrig.report.page.tables import setting
from tokenrig.wording import load_label

_TONES = {"better": "good", "worse": "bad"}


def difference_sections(comparison: Figures) -> list[Section]:
    charts = [chart for load in comparison["loads"] if (chart := _chart(load))["panels"][0]["series"]]
    rows = [
        [*map(Cell, cells), Cell(verdict or "", tone=_TONES.get(verdict, ""))]
        for *cells, verdict in metric_rows(comparison)
    ]
    columns = [("", name) for name in ("Load", "Figure", "A", "B", "Change", "Interval", "Verdict")]
    note = "How B differs from A. "
    if any(metric["interval"] for load in comparison["loads"] for metric in load["metrics"]):
        note += "Each line is the change's interval: one that crosses zero may be noise."
    else:
        note += "There are too few runs for intervals, so any of this may be noise."
    setup = [[Cell(row["key"]), Cell(setting(row["a"])), Cell(setting(row["b"]))] for row in comparison["setup"]]
    return [
        Section("Differences", note, [View(charts)] if charts else [], Table(columns, rows, words=(0, 1, 6))),
        Section("Changes in set-up", table=Table([("", ""), ("", "A"), ("", "B")], setup, (0, 1, 2), prose=True)),
    ]


def _chart(load: Figures) -> Chart:
    metrics = [metric for metric in load["metrics"] if metric["change"] is not None]
    series = [
        {
            "name": metric["verdict"] or "no verdict",
            "color": _TONES.get(metric["verdict"], "c0" if metric["verdict"] == "same" else "muted"),
            "points": "dot",
            "x": [metric["change"] * 100],
            "y": [row],
            "spans": [[end * 100 for end in metric["interval"] or [metric["change"]] * 2]],
            "hover": [f"{metric['label']}\n{change(metric['change'])}"],
        }
        for row, metric in enumerate(metrics)
    ]
    # One wide interval must not squash the rest, so it may run off the edge.
    ends = [0, *(end * 100 for metric in metrics for end in metric["interval"] or [metric["change"]])]
    low, high = min(ends), min(max(ends), max([100, *(200 * metric["change"] for metric in metrics)]))
    margin = max(1, (high - low) / 20)
    return {
        "title": load_label(load["load"]).capitalize(),
        "x": {"title": "change from A to B", "unit": "%", "range": [low - margin, high + margin]},
        "panels": [{"y": {"rows": True, "names": [metric["label"] for metric in metrics]}, "series": series}],
        "lines": [{"x": 0, "label": "", "color": "muted"}],
        "height": 90 + 32 * len(metrics),
    }
