"""A search's part of summary.json, and its answer in a sentence."""

from collections.abc import Iterator, Sequence
from typing import Any

from tokenrig.analysis.distribution import Figures
from tokenrig.analysis.search_bracket import Bracket, Trial, bracket_of, is_tight
from tokenrig.analysis.search_trial import FAILED_REQUESTS, FALLS_BEHIND, judge_trial
from tokenrig.analysis.verdict import FAILED, NO_ANSWER, judge
from tokenrig.plan.search import Search
from tokenrig.record.reader import StoredRun

_BREAKS = {FAILED_REQUESTS: "requests fail", FALLS_BEHIND: "it falls ever further behind"}


def with_search(summary: Figures, run: StoredRun) -> Figures:
    """The summary of a run whose stages are the trials of a search."""
    plan, stages = run.manifest.plan, summary["stages"]
    search = Search.model_validate(plan["search"])
    trials = [judge_trial(run, index, stage, search, plan) for index, stage in enumerate(stages)]
    bracket = bracket_of(trials)
    holds, breaks = bracket.holds, bracket.breaks
    passing = [value for value, trial in bracket.answers.items() if not trial.broken and value <= (holds or 0)]
    failures = [stage for stage, t in zip(stages, trials, strict=True) if t.overloaded and t.value == breaks]
    found = {
        "vary": search.vary,
        "highest_passing": max(passing, default=None),
        "lowest_failing": breaks,
        "first_broken": bracket.answers[breaks].broken if breaks else None,
        "cause": _cause(failures),
        "converged": bool(holds and breaks and is_tight(search, holds, breaks)),
        "trials": [
            {
                "stage": index,
                "value": trial.value,
                "passed": None if trial.overloaded is None else not trial.broken,
                "broken": trial.broken,
            }
            for index, trial in enumerate(trials)
        ],
    }
    arrivals = "conversation" if any("conversations" in stage for stage in stages) else "request"
    unit = "concurrent user{}" if search.vary == "concurrency" else arrivals + "{} a second"
    sentences = [*_answer(unit, bracket, found), *_cautions(search, bracket, trials)]
    if summary["ended"]["reason"] == "finished":
        code, ending = _ending(search, unit, bracket, found, trials)
        sentences.append(ending)
    else:
        # Trials are meant to fail, so only the way that the run ended is judged.
        early = judge(summary | {"stages": [], "warmup": None}, plan)
        code, sentences = early["exit_code"], [early["text"], *sentences]
    verdict = {"exit_code": code, "text": " ".join(filter(None, sentences))}
    return summary | {"complete": summary["ended"]["reason"] == "finished", "search": found, "verdict": verdict}


def _cause(failures: Sequence[Figures]) -> dict[str, Any] | None:
    """The last diagnosis that names something, since a trial that was stopped early may hold too little evidence."""
    causes = [stage["diagnosis"] for stage in reversed(failures) if stage.get("diagnosis")]
    return min(causes, key=lambda cause: not _is_named(cause), default=None)


def _is_named(cause: dict[str, Any] | None) -> bool:
    return cause is not None and cause["limit"] not in ("none", "unknown")


def _amount(unit: str, value: float) -> str:
    return f"{value:,.10g} {unit.format('' if value == 1 else 's')}"


def _answer(unit: str, bracket: Bracket, found: Figures) -> Iterator[str]:
    best, holds, breaks, cause = found["highest_passing"], bracket.holds, bracket.breaks, found["cause"]
    failure = ""
    if breaks:
        what = _BREAKS.get(found["first_broken"], f"{found['first_broken']} breaks")
        explains = _is_named(cause) and (cause["limit"], found["first_broken"]) != ("unsettled", FALLS_BEHIND)
        load = f"{breaks:,.10g}" if holds else _amount(unit, breaks)
        failure = f"; at {load}, {what}" + (f" because {cause['text']}" if explains else "")
    if best:
        at_least = "" if found["converged"] or best != holds else "at least "
        dip = f"; at {holds:,.10g}, {bracket.answers[holds].broken} breaks" if holds and best != holds else ""
        yield f"This server takes {at_least}{_amount(unit, best)} within your limits{dip or failure}."
    elif holds:
        unmet = bracket.answers[holds].broken
        yield f"No load that was tried passes: {unmet} is still not met at {_amount(unit, holds)}{failure}."
    elif breaks:
        yield f"No load that was tried passes{failure}."


def _cautions(search: Search, bracket: Bracket, trials: Sequence[Trial]) -> Iterator[str]:
    held, broke = ({trial.value for trial in trials if trial.overloaded is side} for side in (False, True))
    if mixed := sorted(value for value in broke if value <= max(held, default=0)):
        loads = ", ".join(f"{value:,.10g}" for value in mixed)
        yield f"The results are noisy: a trial failed at {loads}, though as much load held in another."
    elif bracket.holds and bracket.answers[bracket.holds].close:
        yield f"At {bracket.holds:,.10g} the margin is too small to be sure of; a longer run could fail there."


def _ending(search: Search, unit: str, bracket: Bracket, found: Figures, trials: Sequence[Trial]) -> tuple[int, str]:
    code = 0 if found["highest_passing"] else FAILED
    if bracket.blocked and bracket.blocked == bracket.ceiling and not found["converged"]:
        doubt = next(trial.doubt for trial in reversed(trials) if trial.value == bracket.blocked)
        return NO_ANSWER, f"There is no answer at {_amount(unit, bracket.blocked)}, because {doubt}."
    if found["converged"] or bracket.breaks == search.lowest:
        return code, ""
    if bracket.holds == search.highest:
        return code, "That is the search's maximum; raise --max to look further."
    return code and NO_ANSWER, "The time budget ran out before the boundary was found; raise --budget."
