"""The gate's exit code, and the sentence that explains it."""

import signal
from collections import Counter
from collections.abc import Sequence

from tokenrig.gate.results import CaseResult, Verdict

_WORDS = {
    "failed": "failed",
    "regressed": "regressed",
    "inconclusive": "inconclusive",
    "no_baseline": "without a baseline",
    "not_run": "not run",
    "improved": "improved",
    "pass": "passed",
    "seeded": "seeding the history",
    "xfailed": "failed as expected",
    "skipped": "skipped",
}
_OPENINGS = {0: "The gate passed", 1: "The gate failed", 2: "The gate could not measure every case", 3: "No answer"}


def exit_code_of(case: CaseResult) -> int:
    if case.outcome == "failed":
        return 1 if case.runs else 2
    return {"regressed": 1, "inconclusive": 3, "no_baseline": 3, "not_run": 3}.get(case.outcome, 0)


def verdict_of(cases: Sequence[CaseResult], interrupted: int | None, trouble: str | None) -> Verdict:
    """`interrupted` is a signal's number; `trouble` is a sentence on what could not be saved."""
    counts = Counter(str(case.outcome) for case in cases)
    tally = ", ".join(f"{counts[outcome]} {words}" for outcome, words in _WORDS.items() if counts[outcome])
    if interrupted:
        return Verdict(128 + interrupted, f"Interrupted by {signal.Signals(interrupted).name}: {tally}. Use --resume.")
    codes = {*map(exit_code_of, cases), 3 if trouble else 0}
    code = next((code for code in (2, 1, 3) if code in codes), 0)
    text = f"{_OPENINGS[code]}: {tally or 'this shard has no case'}."
    return Verdict(code, f"{text} {trouble}" if trouble else text)
