"""A backtest's figures, and what they mean, for a terminal."""

from collections.abc import Iterator

from tokenrig.analysis.distribution import Figures
from tokenrig.report.text import paragraph

_WORST_SHOWN = 3
_SEES = 0.95
_SOMETIMES_SEES = 0.5
_FALSE_ALARMS_EXPECTED = 0.01
_FEW_TRIALS = 20  # under this, one run moves a rate by more than the gap between _SEES and all
_RERUNS = {
    "csv": "A day's further values stand in for re-runs.",
    "history": "The next recorded runs stand in for re-runs. Only the runs of each baseline are replayed, so those "
    "that the gate has already failed are left out and the false alarms may be too few.",
}


def backtest_text(result: Figures) -> str:
    slowdown = f"{result['slowdown'] * 100:g}% slowdown"
    simulated = " SIMULATED runs are among them." if result["simulated"] else ""
    lines = [
        f"Judged {result['trials']:,} runs in {len(result['series']):,} series.{simulated}",
        "",
        f"false_alarm_rate   {result['false_alarm_rate']:8.2%}  of unchanged runs fail",
        f"inconclusive_rate  {result['inconclusive_rate']:8.2%}  of unchanged runs get no verdict",
        f"mean_runs          {result['mean_runs']:8.2f}  to judge an unchanged run",
        f"detection_rate     {result['detection_rate']:8.2%}  of runs with a {slowdown} fail",
        f"miss_rate          {result['miss_rate']:8.2%}  of runs with a {slowdown} pass",
        "",
    ]
    sentences = (*_detection(result, slowdown), *_false_alarms(result), *_caveats(result))
    return "\n".join(lines + [line for text in sentences for line in paragraph(text)])


def _detection(result: Figures, slowdown: str) -> Iterator[str]:
    caught, every = result["detection_rate"], result["series"]
    how = "sees" if caught >= _SEES else "often misses" if caught >= _SOMETIMES_SEES else "mostly cannot see"
    yield f"This gate {how} a {slowdown}."
    if tolerant := sum(result["slowdown"] <= each["tolerance"] for each in every):
        yield f"That is within the tolerance of {tolerant:,} of the {len(every):,} series, where it is meant to pass."
    weak = [each for each in every if each["detection_rate"] < _SEES and result["slowdown"] > each["tolerance"]]
    if weak and caught < _SEES:
        yield "Longer runs, a quieter machine or more re-runs would help."
    if len(every) > 1:
        for each in sorted(weak, key=lambda each: each["detection_rate"])[:_WORST_SHOWN]:
            yield f"It catches {each['detection_rate']:.1%} in {each['name']}."


def _false_alarms(result: Figures) -> Iterator[str]:
    if false := result["false_alarm_rate"]:
        yield f"About one unchanged run in {1 / false:,.0f} fails."
    else:
        yield f"None of the {result['trials']:,} unchanged runs failed."
    if false > _FALSE_ALARMS_EXPECTED:
        yield "Real changes in the data count as false alarms here; if it has none, raise --tolerance."


def _caveats(result: Figures) -> Iterator[str]:
    if max(each["trials"] for each in result["series"]) < _FEW_TRIALS:
        yield f"These rates are rough: no series had {_FEW_TRIALS} runs to judge."
    if result["short_series"]:
        yield f"Series left out as too short: {len(result['short_series']):,}."
    yield _RERUNS[result["source"]]
