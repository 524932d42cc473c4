"""The page of a run, a search, several runs or a comparison."""

from pathlib import Path

from tokenrig.record.reader import StoredRun
from tokenrig.report.page import tables
from tokenrig.report.page.curves import curve_section
from tokenrig.report.page.details import detail_sections
from tokenrig.report.page.differences import difference_sections
from tokenrig.report.page.frame import color, write_frame
from tokenrig.report.page.opening import opening_of
from tokenrig.report.page.runs import Figures, Shown

PAGE = "report.html"


def write_page(path: Path, runs: list[tuple[str, StoredRun, Figures]], comparison: Figures | None = None) -> None:
    """`runs` holds a label, the run and its summary. `comparison` is a comparison's whole summary."""
    shown = [
        Shown(label, stored, stored.manifest, summary, color(number), alone=len(runs) == 1)
        for number, (label, stored, summary) in enumerate(runs)
    ]
    sections = [
        *(difference_sections(comparison["comparison"]) if comparison else ()),
        tables.stage_section(shown),
        curve_section(shown),
        tables.check_section(shown),
        *detail_sections(shown),
        *tables.breakdown_sections(shown),
        tables.failure_section(shown),
        tables.finding_section(shown),
        tables.setup_section(shown),
        tables.command_section(shown),
    ]
    write_frame(path, opening_of(shown, comparison), sections)
