"""`tokenrig workload`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tokenrig.cli.flags import PlanCommand
from tokenrig.cli.output import show

if TYPE_CHECKING:
    from tokenrig.plan.schema import Plan


@click.command("workload", cls=PlanCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the description as JSON.")
@click.option("--dump", type=Path, metavar="FILE", help="Write each request as a line of JSON to this new file.")
@click.option("--show-preset", metavar="NAME", help="Print a preset as a plan to copy, and do nothing else.")
def command(plan: "Plan", as_json: bool, dump: Path | None, show_preset: str | None) -> None:
    """Describe what `tokenrig run` would send with the same plan and flags. No server is needed or contacted.

    \b
    tokenrig workload --preset rag --requests 500
    tokenrig workload --data trace.jsonl --json
    """
    from tokenrig.plan.presets import preset_text
    from tokenrig.report.live import NotesView
    from tokenrig.report.workload import workload_report
    from tokenrig.runner.describe import describe_workload

    if show_preset:
        show(preset_text(show_preset).rstrip())
        return
    described = describe_workload(plan, dump, NotesView().note)
    show(json.dumps(described, indent=2) if as_json else workload_report(described))
