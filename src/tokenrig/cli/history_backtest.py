"""`tokenrig history backtest`."""

import json
import shutil
from pathlib import Path
from typing import Any

import click

from tokenrig.cli.output import show
from tokenrig.errors import TokenrigError
from tokenrig.plan.checks import parse_share
from tokenrig.report.text import wrapped

_WORST_SHOWN = 3
_SEES = 0.95
_SOMETIMES_SEES = 0.5
_FALSE_ALARMS_EXPECTED = 0.01


def _share(ctx: click.Context, option: click.Parameter, text: str) -> float:
    try:
        share = parse_share(text)
    except ValueError:
        share = 0
    if not 0 < share < 1:
        raise TokenrigError(f"{option.opts[0]}: expected a percentage over 0% and under 100%, such as 10%")
    return share


@click.command("backtest")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--slowdown", default="10%", callback=_share, metavar="N%", help="The one to put in. Default: 10%.")
@click.option("--tolerance", default="5%", callback=_share, metavar="N%", help="The gate's. Default: 5%.")
@click.option("--max-runs", type=click.IntRange(1, 100), metavar="N", help="Of a suspect case. Default: 6.")
@click.option("--lower-is-better", is_flag=True, help="The CSV's values are times, not throughputs.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    file: Path, slowdown: float, tolerance: float, max_runs: int | None, lower_is_better: bool, as_json: bool
) -> None:
    """Replay the gate's rule over past runs, to learn what it can see.

    FILE is a history, or a CSV of series,day,value. Each run is judged as it was, where an alarm counts as false,
    and again with a slowdown put in.
    """
    from tokenrig.gate.backtest import backtest
    from tokenrig.gate.rule import DEFAULT_MAX_RUNS

    result = backtest(file, slowdown, tolerance, max_runs or DEFAULT_MAX_RUNS, lower_is_better)
    show(json.dumps(result, indent=2) if as_json else _report(result))


def _report(result: dict[str, Any]) -> str:
    slowdown = f"{result['slowdown'] * 100:g}% slowdown"
    simulated = " SIMULATED runs are among them." if result["simulated"] else ""
    width = min(100, max(40, shutil.get_terminal_size().columns))
    lines = [
        *wrapped(f"Judged {result['trials']:,} runs in {len(result['series']):,} series.{simulated}", width),
        "",
        f"false_alarm_rate   {result['false_alarm_rate']:8.2%}  of unchanged runs fail",
        f"inconclusive_rate  {result['inconclusive_rate']:8.2%}  of unchanged runs get no verdict",
        f"mean_runs          {result['mean_runs']:8.2f}  to judge an unchanged run",
        f"detection_rate     {result['detection_rate']:8.2%}  of runs with a {slowdown} fail",
        f"miss_rate          {result['miss_rate']:8.2%}  of runs with a {slowdown} pass",
        "",
    ]
    return "\n".join(lines + [line for text in _meaning(result, slowdown) for line in wrapped(text, width)])


def _meaning(result: dict[str, Any], slowdown: str) -> list[str]:
    caught = result["detection_rate"]
    how = "sees" if caught >= _SEES else "often misses" if caught >= _SOMETIMES_SEES else "mostly cannot see"
    said = [f"This gate {how} a {slowdown}."]
    if result["slowdown"] <= result["tolerance"]:
        said.append(f"That is within the tolerance of {result['tolerance'] * 100:g}%, so it is meant to pass.")
    elif caught < _SEES:
        said.append("Longer runs, a quieter machine or more re-runs would help.")
    if result["slowdown"] > result["tolerance"] and len(result["series"]) > 1:
        weak = sorted((s for s in result["series"] if s["detection_rate"] < _SEES), key=lambda s: s["detection_rate"])
        said += [f"It catches only {s['detection_rate']:.0%} in {s['name']}." for s in weak[:_WORST_SHOWN]]
    if false := result["false_alarm_rate"]:
        said.append(f"About one unchanged run in {1 / false:,.0f} fails.")
    else:
        said.append(f"None of the {result['trials']:,} unchanged runs failed.")
    if false > _FALSE_ALARMS_EXPECTED:
        said.append("Real changes in the data count as false alarms here; if it has none, raise --tolerance.")
    if result["too_short"]:
        said.append(f"Series left out as too short: {len(result['too_short']):,}.")
    return [*said, f"Re-runs: {result['reruns']}."]
