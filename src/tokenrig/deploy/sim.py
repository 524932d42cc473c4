"""The simulator as a child process."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from tokenrig.errors import TokenrigError
from tokenrig.sim.settings import SimSettings


@contextmanager
def simulator(settings: SimSettings) -> Iterator[str]:
    """Yields its URL. It ends when its standard input closes, so it cannot outlive us."""
    command = [sys.executable, "-P", "-m", "tokenrig.sim", settings.model_dump_json(exclude_unset=True)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--port", "0", "--exit-with-stdin"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            process_group=0,
        )
        with process:
            try:
                assert process.stdout
                greeting = process.stdout.readline().decode()
                if not greeting.startswith("listening on "):
                    log.seek(0)
                    last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise TokenrigError(f"the simulator did not start: {last_words}")
                yield greeting.split()[-1]
            finally:
                process.kill()
