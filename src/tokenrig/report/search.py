"""The trials of a search, for a terminal."""

from collections.abc import Iterator

from tokenrig.report.figures import OUTCOMES, Figures
from tokenrig.report.text import clean, styled


def trial_lines(summary: Figures) -> Iterator[str]:
    """In order of load, so that the boundary shows."""
    search = summary["search"]
    trials = sorted(search["trials"], key=lambda trial: trial["value"])
    loads = [f"{trial['value']:,.10g}" for trial in trials]
    size = max((len(OUTCOMES[trial["passed"]][0]) for trial in trials), default=0)
    for load, trial in zip(loads, trials, strict=True):
        word, style = OUTCOMES[trial["passed"]]
        early = "" if summary["stages"][trial["stage"]]["complete"] else ", stopped early"
        broken = f": {clean(trial['broken'])}" if trial["broken"] else ""
        outcome = styled(word.ljust(size), style)
        label = f"{search['vary']} {load.rjust(max(map(len, loads)))}"
        yield f"  {label}  {outcome}  stage {trial['stage'] + 1}{early}{broken}"
