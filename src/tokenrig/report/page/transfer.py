"""The sections on the KV cache transfer and the output check."""

from collections.abc import Iterator

from tokenrig.report.page.frame import Cell, Section
from tokenrig.report.page.runs import Shown
from tokenrig.report.page.tables import stage_table
from tokenrig.report.transfer import output_check_lines, transfer_groups

_NOTE = "By the workers' own counters. Share is of successful requests; ms and GB/s are for one transfer."
_TONES = {"NO": "bad", "unproven": "warn"}


def transfer_sections(runs: list[Shown]) -> Iterator[Section]:
    if groups := transfer_groups([stage for run in runs for stage in run.stages]):
        table = stage_table(runs, groups)
        for cell in (cell for row in table.rows for cell in row[1:]):
            cell.tone = _TONES.get(cell.text, "")
        yield Section("KV transfer", _NOTE, table=table)
    items = [
        (
            Cell("pass", line, "good") if run.summary["output_check"]["passed"] else Cell("FAIL", line, "bad"),
            "" if run.alone else run.label,
        )
        for run in runs
        for line in output_check_lines(run.summary)
    ]
    yield Section("Output check", items=items)
