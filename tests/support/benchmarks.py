"""The scripts in benchmarks/, which are not a package."""

import runpy
from pathlib import Path


def benchmark(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / f"{name}.py"))
