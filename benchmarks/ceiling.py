#!/usr/bin/env python3
"""Raise the load on one core past what it holds, and check that each stage's timing-error bound stays true.

    ceiling.py streams 512 640 768 896 1024     closed loop, 100 tokens/s for each stream
    ceiling.py rate 4000 5000 6000 8000         open loop, 4 tokens for each request

It prints a line for each run. It exits 1 if the error of p99 TTFT or of the p99 gap passes the stage's bound, or if
requests pass their own bounds (at p99). 0.1 ms is allowed for the system calls between the two sides' clocks.
"""

import argparse
import sys

from one_core import measure
from refereeing import take_client_core

LOADS = {
    "streams": lambda n: f"--concurrency {n} --ramp 2.5 --requests {3 * n} --output-tokens 256",
    "rate": lambda n: f"--rate {n} --duration 5 --output-tokens 4",
}
COLUMNS = {
    "tokens/s": "output_tokens_per_s",
    "CPU": "worker_cpu_share",
    "valid": "valid",
    "send lag": "send_lag_p99_ms",
    "bound": "timing_error_bound_ms",
    "TTFT error": "ttft_p99_error_ms",
    "gap error": "itl_p99_error_ms",
    "past bound": "beyond_own_bound_p99_ms",
}
SYSTEM_CALLS_MS = 0.1


def is_truthful(run):
    error_ms = max(abs(run["ttft_p99_error_ms"]), abs(run["itl_p99_error_ms"]))
    return max(error_ms - run["timing_error_bound_ms"], run["beyond_own_bound_p99_ms"]) <= SYSTEM_CALLS_MS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=LOADS)
    parser.add_argument("loads", type=int, nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    take_client_core()
    print(*(f"{name:>11}" for name in (args.kind, *COLUMNS)), " (times are p99, in ms)")
    untrue = 0
    for load in args.loads:
        for _ in range(args.repeats):
            run = measure(LOADS[args.kind](load).split(), paired=True)
            untrue += not is_truthful(run)
            cells = (load, *(run[key] for key in COLUMNS.values()))
            print(*(f"{cell!s:>11}" for cell in cells), "" if is_truthful(run) else " UNTRUE", flush=True)
    sys.exit(bool(untrue))
