"""A comparison for a terminal, from its summary.json alone."""

import json
from collections.abc import Iterator
from pathlib import Path

from tokenrig.report.figures import EXIT_STYLES, SIMULATED, Figures, figure, latency
from tokenrig.report.text import WIDTH, clean, paragraph, styled, wrapped
from tokenrig.wording import load_label

HEADINGS = ("load", "figure", "A", "B", "change", "interval", "verdict")
_STYLES = {"worse": "bad", "better": "good"}


def comparison_report(summary: Figures, folder: Path) -> str:
    comparison, verdict = summary["comparison"], summary["verdict"]
    heading = [line for name in "AB" for line in wrapped(side_line(comparison, name), WIDTH, f"{name}: ")]
    if summary["simulated"]:
        heading.append(styled(f"SIMULATED: {SIMULATED}", "warn"))
    setup = [
        line for key, a, b in setup_rows(comparison) for line in wrapped(f"{key}: {a} -> {b}", WIDTH, "  ", "      ")
    ]
    style = EXIT_STYLES.get(verdict["exit_code"], "warn")
    blocks = [
        heading,
        [*_table(metric_rows(comparison)), *paragraph(method(comparison), "dim")],
        [styled("Differences in set-up (A -> B)", "bold"), *setup] if setup else ["The set-ups do not differ."],
        [*paragraph(verdict["text"], style), f"Saved in {clean(folder, 5000)}"],
    ]
    return "\n\n".join("\n".join(block) for block in blocks)


def side_line(comparison: Figures, name: str) -> str:
    side = comparison[name.lower()]
    runs = f"{len(side['runs'])} runs; " if side["runs"][1:] else ""
    requests = side["requests"]
    return f"{clean(side['label'], 300)} ({runs}{requests['succeeded']:,} requests ok, {requests['failed']:,} failed)"


def method(comparison: Figures) -> str:
    rounds, discarded = comparison["rounds"], comparison["discarded_rounds"]
    left_out = f" Invalid rounds left out: {discarded}." if discarded else ""
    if rounds < 2:
        return f"An interval needs at least two samples on each side.{left_out}"
    samples = f"{rounds} paired rounds" if comparison["mode"] == "paired" else "whole runs"
    tolerance = f"{comparison['tolerance'] * 100:g}%"
    return f"From {samples}. The intervals hold together with 95% confidence. Tolerance: {tolerance}.{left_out}"


def metric_rows(comparison: Figures) -> list[list[str]]:
    """Cells under HEADINGS."""
    rows = []
    for load in comparison["loads"]:
        for number, metric in enumerate(load["metrics"]):
            write = latency if "_ms" in metric["metric"] else figure
            interval = " to ".join(map(change, metric["interval"] or [None]))
            names = ["" if number else load_label(load["load"]), metric["label"]]
            values = [write(metric["a"]), write(metric["b"]), change(metric["change"])]
            rows.append([*names, *values, interval, metric["verdict"]])
    return rows


def setup_rows(comparison: Figures) -> list[list[str]]:
    return [[clean(row["key"], 100), _setting(row["a"]), _setting(row["b"])] for row in comparison["setup"]]


def _setting(value: object) -> str:
    return "not set" if value is None else clean(value if isinstance(value, str) else json.dumps(value), 300)


def change(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:+.1%}" if share < 0.9995 else f"{share:+.0%}" if share < 99.995 else ">9999%"


def _table(rows: list[list[str]]) -> Iterator[str]:
    if not rows:
        return
    sizes = [max(map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    gap = " " * max(1, min(3, (WIDTH - sum(sizes)) // (len(sizes) - 1)))
    for row in (HEADINGS, *rows):
        cells = [cell.rjust(sizes[at]) if 2 <= at <= 5 else cell.ljust(sizes[at]) for at, cell in enumerate(row)]
        yield styled(gap.join(cells).rstrip(), "bold" if row is HEADINGS else _STYLES.get(row[-1]))
