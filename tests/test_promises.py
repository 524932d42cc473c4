"""What later versions must keep: stored runs, and the names that programs use."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import click
import pytest

import tokenrig
from tokenrig.cli.main import COMMANDS
from tokenrig.plan.keys import all_keys
from tokenrig.plan.schema import Plan
from tokenrig.runner.finish import finish_run

FIXTURES = Path(__file__).with_name("fixtures")


def leaves(tree, path=""):
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, f"{path}/{key}")
    else:
        yield path, tree


def flags_of(name, command):
    yield name
    yield from (
        f"{name} {flag}" for p in command.params if isinstance(p, click.Option) for flag in p.opts + p.secondary_opts
    )
    if isinstance(command, click.Group):
        context = click.Context(command)
        for inner in command.list_commands(context):
            yield from flags_of(f"{name} {inner}", command.get_command(context, inner))


def interface():
    commands = {name: import_module(f"tokenrig.cli.{name}").command for name in COMMANDS}
    return {
        *(f"python {name}" for name in tokenrig.__all__),
        *(f"plan {'.'.join(key)}" for key in all_keys(Plan)),
        *(flag for name, command in commands.items() for flag in flags_of(f"tokenrig {name}", command)),
    }


def test_no_name_goes_away_or_comes_unnoticed():
    """Add a line to interface.txt for each new name. Never remove one."""
    assert interface() == set((FIXTURES / "interface.txt").read_text().splitlines())


def test_a_run_of_format_1_gives_every_key_and_figure_that_it_stored():
    folder = FIXTURES / "run-format-1"
    stored = dict(leaves(json.loads((folder / "summary.json").read_text())))
    run = tokenrig.open_run(folder)
    now = dict(leaves(run.summary))
    assert stored.keys() <= now.keys()
    figures = {path: value for path, value in stored.items() if not isinstance(value, str)}
    assert {path: now[path] for path in figures} == pytest.approx(figures)
    parts = [run.summary["warmup"], *run.summary["stages"]]
    assert run.requests().num_rows == sum(part["requests"]["scheduled"] for part in parts) == 22


def test_a_killed_run_of_format_1_can_be_finished(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-format-1-killed", tmp_path / "run")
    before = tokenrig.open_run(folder).requests()
    run = finish_run(folder)
    assert run.summary["ended"]["reason"] == "killed"
    assert run.requests() == before
    assert before.num_rows == 46
    assert (folder / "report.html").exists()
