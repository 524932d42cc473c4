"""The gate's exit code, and the sentence that explains it."""

import signal
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tokenrig.gate.results import FAILURES, UNANSWERED, WORST_FIRST, CaseResult, Verdict

_WORDS = {
    "no_baseline": "without a baseline",
    "not_run": "not run",
    "pass": "passed",
    "seeded": "seeding the history",
    "xfailed": "failed as expected",
}
_OPENINGS = {0: "The gate passed", 1: "The gate failed", 2: "The gate could not measure every case", 3: "No answer"}


def tally(cases: Sequence[CaseResult]) -> str:
    counts = Counter(case.outcome for case in cases)
    return ", ".join(f"{counts[each]} {_WORDS.get(each, each)}" for each in WORST_FIRST if counts[each])


def verdict_of(cases: Sequence[CaseResult], out: Path, interrupted: signal.Signals | None, trouble: str) -> Verdict:
    """`trouble` is a sentence on what could not be saved, if anything."""
    if interrupted:
        text = f"Interrupted by {interrupted.name}: {tally(cases)}. To carry on, add --out {out} --resume."
        return Verdict(128 + interrupted, text)
    codes = {*map(_exit_code, cases), 3 if trouble else 0}
    code = next((code for code in (2, 1, 3) if code in codes), 0)
    drifted = sum(case.has_drifted for case in cases)
    drift = f"{drifted} drifted from the accepted baseline." if drifted else ""
    opening = f"{_OPENINGS[code]}: {tally(cases) or 'this shard has no case'}."
    return Verdict(code, " ".join(filter(None, (opening, drift, trouble))))


def _exit_code(case: CaseResult) -> int:
    if case.outcome in FAILURES:
        return 1 if case.runs else 2
    return 3 if case.outcome in UNANSWERED else 0
