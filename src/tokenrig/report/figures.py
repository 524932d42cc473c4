"""Reading a summary's figures, and writing them in few columns. What was not measured is "-"."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenrig.plan.checks import parse_check
from tokenrig.report.text import clean
from tokenrig.wording import first_few, load_label, told_apart

Figures = Mapping[str, Any]  # a summary.json, or a part of one

STOPPED = "stopped early"
SIMULATED = "These numbers come from the simulator, not from a real engine."
OUTCOMES = {True: ("pass", "good"), False: ("FAIL", "bad"), None: ("no answer", "warn")}
EXIT_STYLES = {0: "good", 1: "bad"}  # any other code is a warning


def value_at(part: Any, *path: str) -> Any:
    """None if any step of the way is missing."""
    for key in path:
        part = (part or {}).get(key)
    return part


def per_success(part: Figures, key: str) -> float | None:
    succeeded = part["requests"]["succeeded"]
    return part[key] / succeeded if succeeded and part[key] is not None else None


def figure(value: float | None) -> str:
    """At most five characters, for any value from zero up."""
    if value is None:
        return "-"
    if 0 < value < 0.0995:
        return "<0.01" if value < 0.0095 else f"{value:.3f}"
    for limit, decimals in ((9.995, 2), (99.95, 1), (99_999.5, 0)):
        if value < limit:
            return f"{value:.{decimals}f}"
    for suffix in "kMGT":
        value /= 1000
        if value < 999.5:
            return f"{value:.1f}{suffix}" if value < 99.95 else f"{value:.0f}{suffix}"
    return ">999T"


def count(value: int | None) -> str:
    """At most six characters."""
    return str(value) if value is not None and value < 1_000_000 else figure(value)


def milliseconds(value: float | None) -> str:
    """At most five characters, for a column in ms; longer times carry their own unit."""
    if value is None or value < 99_999.5:
        return figure(value)
    if value < 9_999_500:
        return f"{value / 1000:.0f}s"
    hours = value / 3_600_000
    return f"{hours:.1f}h" if hours < 99.95 else f"{hours:.0f}h" if hours < 999.5 else ">999h"


def latency(value_ms: float | None) -> str:
    if value_ms is None:
        return "-"
    return f"{figure(value_ms)} ms" if value_ms < 999.5 else f"{figure(value_ms / 1000)} s"


def percent(share: float | None) -> str:
    """Never 0% or 100% unless it is."""
    if share is None:
        return "-"
    if 0 < share < 0.01:
        return "<1%"
    return f"{min(share, 0.999):.1%}" if 0.99 < share < 1 else f"{share:.0%}"


def checked_value(check: str, value: float | None) -> str:
    """The figure that a check looked at, in that check's unit."""
    parsed = parse_check(check)
    if value is None:
        return "-"
    if parsed.is_share:
        return f"{told_apart(value * 100, parsed.limit * 100)}%"
    write, unit = (latency, " ms") if parsed.is_time else (figure, "")
    if value != parsed.limit and write(value) == write(parsed.limit):
        return told_apart(value, parsed.limit) + unit
    return write(value)


def stage_mark(summary: Figures, index: int) -> str:
    """What sets a stage's figures apart, if anything. A search stops a trial on purpose once it has failed."""
    stage = summary["stages"][index]
    if not stage["valid"]:
        return "INVALID"
    if stage["complete"]:
        return ""
    failed = "search" in summary and summary["search"]["trials"][index]["passed"] is False
    return STOPPED if failed else "PARTIAL"


def why_partial(summary: Figures) -> str:
    ended, skipped = summary["ended"], summary["stages_not_run"]
    cause = clean(ended["message"] or ended["reason"].replace("_", " "), 300).rstrip(".")
    text = "Not every stage ran to its end." if ended["reason"] == "finished" else f"The run ended early: {cause}."
    return text + (f" Not run: {first_few([load_label(load) for load in skipped], 5, '; ')}." if skipped else "")


def unsuccessful(part: Figures) -> Iterator[tuple[int, str, str, str]]:
    """Of a stage or the warm-up: how many, what became of them, and their kind and first message if they have one."""
    for outcome, key in (("failed", "failures"), ("cancelled", "cancellations")):
        for kind, entry in part[key].items():
            yield entry["count"], outcome, kind, entry["example"] or ""
    if unsent := part["requests"]["unsent"]:
        yield unsent, "never sent", "", ""


def check_outcome(summary: Figures, index: int, check: Figures) -> tuple[bool | None, str]:
    """Whether it passed, and its figure. That of a trial stopped early lacks the requests that broke the check."""
    if stage_mark(summary, index) == STOPPED and summary["search"]["trials"][index]["broken"] == check["check"]:
        return False, STOPPED
    return check["passed"], checked_value(check["check"], check["value"])


def clock(seconds: float) -> str:
    minutes, whole = divmod(int(max(seconds, 0)), 60)
    return f"{minutes}:{whole:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{whole:02}"


def failure_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n} {clean(kind, 40)}" for kind, n in sorted(counts.items(), key=lambda item: -item[1]))
