"""A gate's result as Markdown for a pull request or a job summary: worst first, and of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from tokenrig.gate.render import words
from tokenrig.gate.results import WORST_FIRST, CaseResult, GateResult
from tokenrig.gate.verdict import tally
from tokenrig.report.figures import SIMULATED
from tokenrig.report.markdown import escaped, pipe_table
from tokenrig.report.text import clean

MAX_BYTES = 60_000  # a comment on GitHub holds 65,536 characters

_MOST_METRICS = 24
_MOST_ITEMS = 12
_MOST_TEXT = 400
_ROOM_FOR_OMISSION = 400


def markdown(result: GateResult) -> str:
    blocks = [f"## Gate {_short(words.subject(result))}", f"**{_short(result.verdict.text)}**"]
    if result.simulated:
        blocks.append(f"> SIMULATED: {SIMULATED}")
    notes = ["### Waivers", _bullets(map(words.waiver_line, result.waiver_notes))] if result.waiver_notes else []

    room = MAX_BYTES - _ROOM_FOR_OMISSION - sum(map(_size, blocks + notes))
    cases = sorted(result.cases, key=_badness)
    for index, case in enumerate(cases):
        section = "\n\n".join(filter(None, _section(case)))
        room -= _size(section)
        if room < 0:
            blocks.append(f"Left out for size, and given in gate.json: {tally(cases[index:])}.")
            break
        blocks.append(section)
    return "\n\n".join(blocks + notes) + "\n"


def _size(block: str) -> int:
    return len(block.encode()) + len("\n\n")


def _short(text: str) -> str:
    return escaped(clean(text, _MOST_TEXT))


def _badness(case: CaseResult) -> tuple[int, bool, float]:
    loss = max((abs(metric.change or 0) for metric in case.metrics if metric.verdict == "regressed"), default=0)
    return WORST_FIRST.index(case.outcome), not case.has_drifted, -loss


def _section(case: CaseResult) -> Iterator[str]:
    yield f"### {words.label(case.outcome).upper()}: {_short(case.name)}"
    yield _bullets(chain([f"Reason: {case.reason}"] if case.reason else [], words.remarks(case)))
    metrics = sorted(case.metrics, key=lambda metric: WORST_FIRST.index(metric.verdict))
    yield pipe_table(words.HEADINGS, [words.metric_row(metric) for metric in metrics[:_MOST_METRICS]], words.NUMBERS)
    yield _omitted(metrics, _MOST_METRICS)


def _bullets(lines: Iterable[str]) -> str:
    every = list(lines)
    shown = [*map(_short, every[:_MOST_ITEMS]), _omitted(every, _MOST_ITEMS)]
    return "\n".join(f"- {line}" for line in shown if line)


def _omitted(items: Sequence[object], most: int) -> str:
    return f"And {len(items) - most} more, in gate.json." if len(items) > most else ""
