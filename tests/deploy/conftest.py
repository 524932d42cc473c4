import os
import shlex

import pytest


@pytest.fixture
def nvidia_smi(tmp_path_factory, monkeypatch):
    """Puts first on the PATH an nvidia-smi that prints these rows, whatever GPUs this machine has."""
    program = tmp_path_factory.mktemp("driver") / "nvidia-smi"
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def lists(*rows, status=0):
        program.write_text(f"#!/bin/sh\nprintf '%s\\n' {shlex.join(rows)}\nexit {status}\n")
        program.chmod(0o755)

    return lists
