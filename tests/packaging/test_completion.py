"""Completion, as typed into an interactive bash."""

import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tokenrig.cli.main import COMMANDS

ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "TERM": "dumb"}


@pytest.fixture(scope="module")
def press_tab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("completion")
    (folder / "my-plan.yaml").touch()
    (folder / "my-runs").mkdir()
    ours, its = pty.openpty()
    env = ENV | {"HISTFILE": os.devnull, "INPUTRC": os.devnull}
    bash = subprocess.Popen(
        ["bash", "--norc", "-i"], stdin=its, stdout=its, stderr=its, cwd=folder, env=env, start_new_session=True
    )
    os.write(ours, b'eval "$(tokenrig completion bash)"; show() { echo "<<$*>>$((6*7))"; }\n')

    def press_tab(line):
        # Ctrl-A goes to the start of the line, so that it is shown instead of run.
        os.write(ours, f"tokenrig {line}\t\x01show \n".encode())
        seen = b""
        while b">>42" not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode().rpartition("<<tokenrig ")[2].partition(">>")[0]

    yield press_tab
    bash.kill()
    bash.wait()
    os.close(ours)
    os.close(its)


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        ("wor", "kload"),
        ("--ver", "sion"),
        ("run --sim --concu", "rrency"),
        ("run --api emb", "eddings"),
        ("run --preset lo", "ng-context"),
        ("run --set workload.cancel_s", "hare"),
        ("search --vary r", "ate"),
        ("run my-p", "lan.yaml"),
        ("run --sim --data my-p", "lan.yaml"),
        ("run --out my-", "runs/"),
        ("report my-r", "uns/"),
        ("completion z", "sh"),
        ("compat inf", "erence-perf"),
        ("run --model my-p", ""),
        ("nothing --s", ""),
    ],
)
def test_bash_completes(press_tab, typed, added):
    assert press_tab(typed) == typed + added


@pytest.mark.parametrize(("shell", "word"), [("zsh", "1"), ("fish", "")])
def test_other_shells_get_every_command_without_heavy_imports(shell, word):
    script = subprocess.check_output(["tokenrig", "completion", shell], env=ENV, text=True)
    assert f"_TOKENRIG_COMPLETE={shell}_complete" in script
    asked = {"_TOKENRIG_COMPLETE": f"{shell}_complete", "COMP_WORDS": "tokenrig ", "COMP_CWORD": word}
    answer = subprocess.run(
        ["tokenrig"], env=ENV | asked | {"PYTHONPROFILEIMPORTTIME": "1"}, text=True, capture_output=True, check=True
    )
    assert set(COMMANDS) <= set(answer.stdout.replace(",", " ").split())
    assert "pydantic" not in answer.stderr
