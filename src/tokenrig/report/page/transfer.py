"""The sections on the KV cache transfer and the output check."""

from collections.abc import Iterator

from tokenrig.report.page.frame import Cell, Section, Table
from tokenrig.report.page.runs import Shown
from tokenrig.report.transfer import output_check_lines, transfer_groups, transfer_rows

_NOTE = "By the workers' own counters. Share is of successful requests; ms and GB/s are for one transfer."
_TONES = {"NO": "bad", "unproven": "warn"}


def transfer_sections(runs: list[Shown]) -> Iterator[Section]:
    names = [run.stage_name(index) for run in runs for index in range(len(run.stages))]
    if groups := transfer_groups([stage for run in runs for stage in run.stages]):
        columns = [("", "Stage"), *((title, heading) for title, own in groups for heading in own)]
        rows = [
            [Cell(name), *(Cell(text, tone=_TONES.get(text, "")) for text in row)]
            for name, row in zip(names, transfer_rows(groups), strict=True)
        ]
        yield Section("KV transfer", _NOTE, table=Table(columns, rows))
    items = [
        (
            Cell("pass", line, "good") if run.summary["output_check"]["passed"] else Cell("FAIL", line, "bad"),
            "" if run.alone else run.label,
        )
        for run in runs
        for line in output_check_lines(run.summary)
    ]
    yield Section("Output check", items=items)
