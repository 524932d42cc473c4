"""Printing for commands. A reader that has gone away does not change the exit code."""

from contextlib import suppress

import click

from tokenrig.report.text import clean, styled


def show(text: str) -> None:
    with suppress(BrokenPipeError):
        click.echo(text)


def show_error(message: str) -> None:
    with suppress(OSError):
        for line in message.split("\n"):
            click.echo(f"{styled('error:', 'bad')} {clean(line)}", err=True)
