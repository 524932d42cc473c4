"""`tokenrig history backtest`."""

import json
from pathlib import Path

import click

from tokenrig.cli.output import show
from tokenrig.errors import TokenrigError
from tokenrig.gate.backtest import backtest
from tokenrig.gate.render.backtest_text import backtest_text
from tokenrig.gate.rule import DEFAULT_MAX_RUNS
from tokenrig.plan.checks import parse_change


def _share(ctx: click.Context, option: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else parse_change(text)
    except ValueError as error:
        raise TokenrigError(f"{option.opts[0]}: {error}") from None


@click.command("backtest")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--slowdown", default="10%", callback=_share, metavar="N%", help="The one to put in. Default: 10%.")
@click.option("--tolerance", callback=_share, metavar="N%", help="Default: a history's own, or 5%.")
@click.option("--max-runs", type=click.IntRange(1, 100), metavar="N", help="Of a suspect case. Default: 6.")
@click.option("--lower-is-better", is_flag=True, help="The CSV's values are times, not throughputs.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    file: Path, slowdown: float, tolerance: float | None, max_runs: int | None, lower_is_better: bool, as_json: bool
) -> None:
    """Replay the gate's rule over past runs, to learn what it can see.

    FILE is a history, or a CSV of series,day,value. Each run is judged as it was, where an alarm counts as false,
    and again with a slowdown put in.
    """
    result = backtest(file, slowdown, tolerance, max_runs or DEFAULT_MAX_RUNS, lower_is_better)
    show(json.dumps(result, indent=2) if as_json else backtest_text(result))
