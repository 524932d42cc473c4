"""The page of a run, a search, several runs or a comparison."""

from pathlib import Path

from tokenrig.analysis.distribution import Figures
from tokenrig.record.reader import StoredRun
from tokenrig.report.page import tables
from tokenrig.report.page.curves import curve_section
from tokenrig.report.page.details import detail_sections
from tokenrig.report.page.differences import difference_sections
from tokenrig.report.page.frame import color, write_frame
from tokenrig.report.page.opening import opening_of
from tokenrig.report.page.runs import Shown
from tokenrig.report.page.transfer import transfer_sections
from tokenrig.report.text import clean

PAGE = "report.html"


def write_page(path: Path, runs: list[tuple[str, StoredRun, Figures]], comparison: Figures | None = None) -> None:
    """`runs` holds a label, the run and its summary. `comparison` is a comparison's whole summary."""
    inner = comparison["comparison"] if comparison else None
    shown = []
    for number, (given, stored, summary) in enumerate(runs):
        label = clean(given, 200)
        place = int(number >= len(inner["a"]["runs"])) if inner else number
        group = "AB"[place] if inner else label
        shown.append(Shown(label, stored, stored.manifest, summary, group, color(place), alone=len(runs) == 1))
    # A side's runs share their set-up, so the first speaks for all.
    firsts = list({run.group: run for run in reversed(shown)}.values())[::-1] if inner else shown
    stages, curves, checks = tables.stage_section(shown), curve_section(shown), tables.check_section(shown)
    details, by_stage = detail_sections(shown), [tables.throughput_section(shown), *transfer_sections(shown)]
    sections = [
        *(
            [*difference_sections(inner), curves, *details, stages, *by_stage, checks]
            if inner
            else [stages, curves, *by_stage, checks, *details]
        ),
        *tables.breakdown_sections(shown),
        tables.failure_section(shown),
        tables.finding_section(shown),
        tables.setup_section(firsts),
        tables.command_section(firsts, inner),
    ]
    write_frame(path, opening_of(shown, comparison), sections)
