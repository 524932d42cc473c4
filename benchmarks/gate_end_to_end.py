"""The gate from end to end: what passes and what fails, on the simulator and on llama-server.

python benchmarks/gate_end_to_end.py [unchanged] [slower] [failure] [llama]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("TOKENRIG_TEST_CACHE") or Path(__file__).resolve().parents[1] / ".cache").absolute()
SEEDING_RUNS = 5

BATCHING = {
    "deployment": {"engine": "sim", "options": {"step_ms": 30, "decode_ms_per_seq": 0.5}},
    "workload": {"input_tokens": 128, "output_tokens": 16},
    "load": {"concurrency": 4, "requests": 12},
}
MANY = {
    "deployment": {"engine": "sim", "options": {"ttft_ms": 30, "itl_ms": 1, "faults": {"http_500": 0.0001}}},
    "workload": {"input_tokens": 16, "output_tokens": 4},
    "load": {"concurrency": 32, "requests": 10_000},
}
LLAMA = {
    "deployment": {
        "engine": "llama.cpp",
        "command": [str(CACHE / "llama/bin/llama-server")],
        "model": str(CACHE / "model.gguf"),
        "options": {"parallel": 4, "ctx-size": 2048, "threads": 1},
        "args": ["--offline", "--no-ui"],
    },
    "target": {"api": "completions"},
    "workload": {"tokenizer": str(CACHE / "smollm2"), "input_tokens": 8, "output_tokens": 48},
    "load": {"concurrency": 4, "requests": 8, "warmup_requests": 1},
}


class Gate:
    def __init__(self, folder: Path, case: dict[str, Any]) -> None:
        self.folder = folder
        (folder / "suite.json").write_text(json.dumps({"cases": {"case": case}}))

    def __call__(self, *flags: str, show: bool = False) -> tuple[int, dict[str, Any]]:
        command = [sys.executable, "-m", "tokenrig", "gate", "suite.json", "--history", "h.db", "--json", "gate.json"]
        done = subprocess.run([*command, "-q", *flags], cwd=self.folder, capture_output=True, text=True)
        if done.returncode == 2 or not done.stdout:
            sys.exit(done.stdout + done.stderr)
        if show:
            print(done.stdout)
        return done.returncode, json.loads((self.folder / "gate.json").read_text())["cases"][0]

    def seeded(self) -> "Gate":
        for _ in range(SEEDING_RUNS):
            code, case = self("--record")
            if code:
                sys.exit(f"could not seed the history: {case['reason']}")
        return self


def unchanged(folder: Path) -> bool:
    gate = Gate(folder, BATCHING).seeded()
    results = [gate("--record") for _ in range(20)]
    passed = sum(code == 0 for code, _ in results)
    runs = sum(len(case["runs"]) for _, case in results)
    print(f"{passed} of 20 passed, in {runs} runs", *(case["reason"] for code, case in results if code), sep="\n")
    return passed == 20


def slower(folder: Path) -> bool:
    costs = ("--set", "deployment.options.step_ms=33", "--set", "deployment.options.decode_ms_per_seq=0.55")
    code, case = Gate(folder, BATCHING).seeded()(*costs, show=True)
    return bool(code == 1 and case["outcome"] == "regressed")


def failure(folder: Path) -> bool:
    code, case = Gate(folder, MANY)("--record", show=True)
    return code == 1 and "1 of 10,000 requests failed" in case["reason"]


def llama(folder: Path) -> bool:
    code, case = Gate(folder, LLAMA).seeded()("--set", "deployment.options.parallel=2", show=True)
    per_token = [metric["change"] for metric in case["metrics"] if metric["metric"] == "tpot.p50"]
    return bool(code == 1 and case["outcome"] == "regressed" and per_token[0] < 0)


def main() -> int:
    trials: dict[str, Callable[[Path], bool]] = {each.__name__: each for each in (unchanged, slower, failure, llama)}
    names = sys.argv[1:] or list(trials)
    if set(names) - trials.keys():
        sys.exit(__doc__)
    missed = 0
    for name in names:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            held = trials[name](Path(folder))
        print(f"{name}: {'as expected' if held else 'NOT AS EXPECTED'} ({time.monotonic() - began:.0f} s)", flush=True)
        missed += not held
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
