"""`tokenrig up`."""

from typing import TYPE_CHECKING

import click

from tokenrig.cli.flags import FLAGS, PlanCommand
from tokenrig.cli.output import show, show_error

if TYPE_CHECKING:
    from tokenrig.plan.schema import Plan

_NAMES = ("--sim", "--sim-option", "--model", "--api", "--api-key", "--set", "--out")
_FLAGS = {"Plan": tuple(flag for group in FLAGS.values() for flag in group if flag.name in _NAMES)}


@click.command("up", cls=PlanCommand, table=_FLAGS)
@click.option("--dry-run", is_flag=True, help="Print the commands, environment and files, and start nothing.")
def command(plan: "Plan", dry_run: bool) -> None:
    """Start PLAN's deployment, check it with a real request, and keep it up until Ctrl-C.

    \b
    tokenrig up plan.yaml
    tokenrig up plan.yaml --dry-run

    Exit codes: 1 it crashed; 2 it did not start; 130 or 143 it was stopped.
    """
    from tokenrig.report.live import NotesView
    from tokenrig.report.text import clean
    from tokenrig.runner import up

    if dry_run:
        show(up.dry_run(plan).rstrip())
        return
    code, crash = up.keep_up(
        plan,
        NotesView().note,
        lambda running: show(f"Ready at {clean(running.url)}\nLogs are in {clean(running.folder)}\nCtrl-C stops it."),
    )
    if crash:
        show_error(crash)
    raise click.exceptions.Exit(code)
