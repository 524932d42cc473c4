"""`tokenrig search`."""

from typing import TYPE_CHECKING

import click

from tokenrig.cli.flags import FLAGS, Flag, PlanCommand
from tokenrig.cli.output import show

if TYPE_CHECKING:
    from tokenrig.plan.schema import Plan

_OWN = (
    Flag("--vary concurrency|rate", "search.vary", "Default: concurrency."),
    Flag("--min N", "search.min", "The lowest load, and the first. Default: start at 1."),
    Flag("--max N", "search.max", "The highest load. Default: 1024 users, or 1000 a second."),
    Flag("--budget TIME", "search.budget", "Time for all the trials. Default: 10m."),
    Flag("--precision N%", "search.precision", "How closely to find a rate. Default: 5%."),
)
_HELP = {
    "load.concurrency": "With --vary rate: a cap on requests in flight.",
    "load.rate": "Refused: use --vary rate.",
    "load.speedup": "Refused: a search chooses the load.",
    "load.duration": "Time that each trial sends for. Default: from the latency and the budget.",
    "load.ramp": "Raise the load over the start of each trial. Default: users start one TTFT apart.",
}
_LOAD = tuple(Flag(flag.usage, flag.key, _HELP.get(flag.key, flag.help), flag.gather) for flag in FLAGS["Load"])


@click.command("search", cls=PlanCommand, table={"Search": _OWN} | FLAGS | {"Load": _LOAD})
@click.option("--quiet", "-q", is_flag=True, help="Show only each trial's outcome, and the final table.")
def command(plan: "Plan", quiet: bool) -> None:
    """Find the highest load that passes every --check. PLAN is a YAML or JSON file; flags override it.

    \b
    tokenrig search --url http://127.0.0.1:8000 --check 'ttft.p99 < 2s'
    tokenrig search --sim --vary rate --check 'e2e.p90 < 1s' --budget 3m

    Exit codes: 0 a load passes; 1 none does; 2 nothing was measured; 3 no answer can be given.
    """
    from tokenrig.report.live import live_view
    from tokenrig.report.table import final_report
    from tokenrig.runner.search import search_plan

    with live_view(quiet) as view:
        run = search_plan(plan, view)
    show(final_report(run.summary, run.path))
    raise click.exceptions.Exit(run.exit_code)
