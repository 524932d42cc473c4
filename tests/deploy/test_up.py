"""`tokenrig up`, as a user runs it."""

import os
import signal
import subprocess
import sys

import pytest
from support.cli import session_processes
from support.real import answers


@pytest.fixture
def up(tmp_path, stack):
    def up(*flags):
        command = [sys.executable, "-m", "tokenrig", "up", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        stack.callback(process.kill)
        return process

    return up


def test_it_serves_until_ctrl_c(up, tmp_path):
    process = up("--sim", "--out", "here")
    url = process.stdout.readline().removeprefix("Ready at ").strip()
    assert answers(f"{url}/v1/models")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert "here/logs" in process.stdout.read()
    assert os.listdir(tmp_path / "here") == ["logs"]
    assert not session_processes(process.pid)


def test_a_crash_ends_it(up):
    process = up("--sim")
    assert process.stdout.readline().startswith("Ready at ")
    (server,) = (pid for pid, line in session_processes(process.pid).items() if "-m tokenrig.sim" in line)
    os.kill(server, signal.SIGKILL)
    assert process.wait(60) == 1
    assert "server was killed by SIGKILL" in process.stderr.read()


def test_a_dry_run_needs_no_engine_and_writes_nothing(up, tmp_path):
    (tmp_path / "plan.yaml").write_text("deployment: {engine: vllm, model: org/m, env: {HF_TOKEN: hf_very_private}}")
    process = up("plan.yaml", "--dry-run")
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    assert "vllm serve org/m" in output
    assert "very_private" not in output
    assert os.listdir(tmp_path) == ["plan.yaml"]


def test_a_plan_without_a_deployment_is_refused(up):
    process = up()
    assert "nothing to start" in process.communicate(timeout=60)[1]
    assert process.returncode == 2
