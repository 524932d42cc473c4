"""A reader that goes away, as `| head` does, costs no file and does not change the exit status."""

import os
import sys

import pytest

from tokenrig.cli.main import _exit_code

STAGES = '[{"rate":20,"duration":1}]'
COMMANDS = {
    "aiperf": "profile -m sim --tokenizer builtin --url {url} --isl 8 --osl 3 --request-count 2 --artifact-dir out",
    "vllm": "bench serve --base-url {url} --skip-tokenizer-init --input-len 8 --output-len 3 --num-prompts 2 "
    "--save-result --result-dir out",
    "inference-perf": "--server.base_url {url} --load.stages {stages} --storage.local_storage.path out",
}


@pytest.mark.parametrize("tool", COMMANDS)
def test_a_closed_stdout_changes_nothing(tool, start_sim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = COMMANDS[tool].format(url=start_sim(ttft_ms=1), stages=STAGES).split()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        code = _exit_code(["compat", tool, *words])
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), writer)  # so that closing can flush
    assert code == 0
    assert list(tmp_path.glob("out/*.json"))
