"""Fuzz one of our parsers with atheris (`pip install atheris`).

    python benchmarks/fuzz.py plans --seconds 600 --work /tmp/fuzz
    python benchmarks/fuzz.py plans --replay /tmp/fuzz/plans/findings/NAME

A finding is an undeclared exception, a broken invariant, a socket, a foreign file, or 5 CPU seconds on one input.
One input is kept for each place in the code. The corpus in the work folder carries over to the next run.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fuzzing.engine import replay

TARGETS = ("replies", "data", "plans", "checks", "waivers", "filters")


def fuzz(target, seconds, work):
    findings, log = work / "findings", work / "log"
    findings.mkdir(parents=True, exist_ok=True)
    # Plans expand ${NAME}, so the environment is bare.
    environment = {"PYTHONPATH": str(Path(__file__).resolve().parent), "HOME": str(work), "PYTHONHASHSEED": "0"}
    executions, end = 0, time.monotonic() + seconds
    # A crash in native code ends libFuzzer, which saves the input. It is then started again.
    while (left := round(end - time.monotonic())) > 0:
        with log.open("wb") as output, tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", "fuzzing.engine", target, str(left), str(work)]
            subprocess.run(command, cwd=scratch, env=environment, stdout=output, stderr=output, check=False)
        counted = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
        if not counted:
            print(f"The fuzzer itself failed; see {log}", file=sys.stderr)
            return 2
        executions += int(counted[1])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    found = sorted(path for path in findings.iterdir() if path.suffix != ".txt")
    print(f"{target}: {executions:,} executions, {usage.ru_utime + usage.ru_stime:.0f} CPU s, {len(found)} findings")
    for path in found:
        print(f"  {path}")
    return 1 if found else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--work", type=Path, help="the folder for the corpus and the findings")
    mode.add_argument("--replay", type=Path, help="run one saved input, and show its traceback")
    options = parser.parse_args()
    if options.work:
        return fuzz(options.target, options.seconds, options.work.resolve() / options.target)
    content = options.replay.read_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        replay(options.target, content)
    return 0


if __name__ == "__main__":
    sys.exit(main())
