"""`tokenrig report`."""

from pathlib import Path

import click

from tokenrig.cli.output import show, show_error
from tokenrig.errors import TokenrigError


@click.command("report")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
def command(runs: tuple[str, ...]) -> None:
    """Redo the summary of saved runs, and print it. RUN is a run's folder.

    This also finishes a run that was killed. It exits 0 if every run could be read, whatever they measured, and
    otherwise 2.
    """
    from tokenrig.report.table import final_report
    from tokenrig.runner.finish import finish_run

    shown = 0
    for folder in runs:
        try:
            run = finish_run(Path(folder))
        except TokenrigError as error:
            show_error(str(error))
            continue
        show(("\n" if shown else "") + final_report(run.summary, run.path))
        shown += 1
    raise click.exceptions.Exit(0 if shown == len(runs) else 2)
