import re

import pytest

from tokenrig.cli.main import _exit_code


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs tokenrig in this process and in tmp_path. Gives its exit code and its output, without colours."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENRIG_DEBUG", "1")

    def run(*arguments):
        code = _exit_code(list(map(str, arguments)))
        return code, re.sub(r"\x1b\[[\d;]*m", "", "".join(capsys.readouterr()))

    return run
