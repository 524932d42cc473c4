"""A gate's result for a terminal or a CI log."""

from tokenrig.gate.render import words
from tokenrig.gate.results import FAILURES, PASSES, UNANSWERED, CaseResult, GateResult
from tokenrig.report.figures import EXIT_STYLES, SIMULATED
from tokenrig.report.text import WIDTH, clean, paragraph, styled, wrapped

_INDENT = "  "
_STYLES = {
    **dict.fromkeys(FAILURES, "bad"),
    **dict.fromkeys(UNANSWERED, "warn"),
    **dict.fromkeys(PASSES, "good"),
}


def terminal_report(result: GateResult) -> str:
    heading = paragraph(f"Gate {words.subject(result)}", "bold")
    if result.simulated:
        heading += paragraph(f"SIMULATED: {SIMULATED}", "warn")
    notes = [line for note in result.waiver_notes for line in wrapped(words.waiver_line(note), WIDTH, "", _INDENT)]
    ending = paragraph(result.verdict.text, EXIT_STYLES.get(result.verdict.exit_code, "warn"))
    blocks = [heading, *(_titled(case) for case in result.cases), notes, ending]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def plain_details(case: CaseResult) -> str:
    """All but the case's name and outcome, without colour."""
    return "\n".join(line for line, _ in _details(case))


def _titled(case: CaseResult) -> list[str]:
    title = wrapped(case.name, WIDTH, f"{words.label(case.outcome).upper()}  ")
    return [
        *(styled(line, _STYLES.get(case.outcome, "bold")) for line in title),
        *(styled(line, style) for line, style in _details(case)),
    ]


def _details(case: CaseResult) -> list[tuple[str, str | None]]:
    """Lines and their styles."""

    def indented(text: str) -> list[tuple[str, str | None]]:
        return [(line, None) for line in wrapped(text, WIDTH, _INDENT, _INDENT * 2)] if clean(text) else []

    after = list(words.remarks(case))
    if case.runs and case.outcome not in PASSES:
        after.append(f"Last run: {case.runs[-1]}")
    return [*indented(case.reason), *_table(case), *(line for text in after for line in indented(text))]


def _table(case: CaseResult) -> list[tuple[str, str | None]]:
    """Each load heads its metrics: as a column it would not leave room for long names."""
    rows = [words.metric_row(metric) for metric in case.metrics]
    sizes = [max(map(len, column)) for column in zip(words.HEADINGS, *rows, strict=True)]
    sizes[1] = max([sizes[1] + len(_INDENT), *(len(row[0]) for row in rows)])

    def aligned(first: str, cells: list[str]) -> str:
        numbers = (cells[column].rjust(sizes[column]) for column in words.NUMBERS)
        return _INDENT + "  ".join([first.ljust(sizes[1]), *numbers, cells[-1]])

    lines: list[tuple[str, str | None]] = []
    load = None
    for metric, row in zip(case.metrics, rows, strict=True):
        if metric.load != load:
            load = metric.load
            lines.append((aligned(row[0], list(words.HEADINGS)), "dim"))
        lines.append((aligned(_INDENT + row[1], row), None if metric.verdict == "pass" else _STYLES[metric.verdict]))
    return lines
