#!/usr/bin/env python3
"""Run tokenrig on core 0 against referee.c on core 1, and hold its summary against what the referee saw.

    one_core.py [--ttft-ms 50] [--itl-ms 10] -- FLAGS OF `tokenrig run`...

It prints one JSON line. The errors compare tokenrig's figures with the referee's, so give it one stage.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from duel import percentile, sample, start_referee


def measure(flags, ttft_ms, itl_ms, folder):
    server, url = start_referee(folder, ttft_ms, itl_ms)
    try:
        command = [sys.executable, "-m", "tokenrig", "run", "--url", url, "--out", folder / "run", "--quiet", *flags]
        began, cpu, peak_mb = time.time(), {}, 0.0
        client = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
        while client.poll() is None:
            peak_mb = max(peak_mb, sample(client.pid, cpu))
            time.sleep(0.25)
        truth = json.load(urllib.request.urlopen(f"{url}/truth"))
    finally:
        server.kill()
    stage = json.loads((folder / "run/summary.json").read_text())["stages"][0]
    served = sorted(truth["requests"])[-stage["requests"]["succeeded"] :]
    span_s = served[-1][0] - served[0][0]
    return {
        "requests": stage["requests"],
        "valid": stage["valid"],
        "arrivals_per_s_at_server": round((len(served) - 1) / span_s, 2) if span_s else None,
        "peak_streams_at_server": truth["peak_streams"],
        "output_tokens_per_s": round(stage["output_tokens_per_s"]),
        "requested_tokens": [stage["requested_input_tokens"], stage["requested_output_tokens"]],
        "send_lag_p99_ms": round(stage["send_lag_ms"]["p99"], 3),
        "timing_error_bound_ms": round(stage["timing_error_ms"], 3),
        "ttft_p99_error_ms": round(stage["ttft_ms"]["p99"] - percentile([r[1] for r in served], 0.99), 3),
        "itl_p99_error_ms": round((stage["itl_ms"]["p99"] or 0) - truth["itl_p99_ms"], 3),
        "worker_cpu_share": round(stage["client"]["cpu_share"], 2),
        "start_s": round(served[0][0] - began, 2),
        "peak_mb": round(peak_mb),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ttft-ms", type=float, default=50)
    parser.add_argument("--itl-ms", type=float, default=10)
    parser.add_argument("flags", nargs="+")
    args = parser.parse_args()
    os.sched_setaffinity(0, {0})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    scratch = Path(tempfile.mkdtemp(prefix="one-core-"))
    try:
        print(json.dumps(measure(args.flags, args.ttft_ms, args.itl_ms, scratch)))
    finally:
        shutil.rmtree(scratch)
