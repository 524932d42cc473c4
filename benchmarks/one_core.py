#!/usr/bin/env python3
"""Run tokenrig on core 0 against referee.c on core 1, and hold its summary against what the referee saw.

    one_core.py [--ttft-ms 50] [--itl-ms 10] [--tls] [--paired] -- FLAGS OF `tokenrig run`...

It prints one JSON line. The errors compare tokenrig's figures with the referee's, so give it one stage.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from refereeing import percentile, referee, sample, take_client_core


def measure(flags, ttft_ms=50, itl_ms=10, tls=False, paired=False):
    with tempfile.TemporaryDirectory(prefix="one-core-") as scratch:
        folder = Path(scratch)
        flags = [*flags, *["--ca-file", folder / "ca.pem"] * tls, *["--body", "tell_truth=true"] * paired]
        with referee(folder, ttft_ms, itl_ms, tls) as (url, fetch_truth):
            command = [sys.executable, "-m", "tokenrig", "run", "--url", url, "--out", folder / "run", "-q", *flags]
            began, cpu, peak_mb = time.time(), {}, 0.0
            client = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
            while client.poll() is None:
                peak_mb = max(peak_mb, sample(client.pid, cpu))
                time.sleep(0.25)
            truth = fetch_truth()
        stage = json.loads((folder / "run/summary.json").read_text())["stages"][0]
        own_errors = errors_of_requests(folder / "run", truth) if paired else {}
    served = sorted(truth["requests"])[-stage["requests"]["succeeded"] :]
    span_s, ttfts = served[-1][0] - served[0][0], [request[1] for request in served]
    return {
        "requests": stage["requests"],
        "valid": stage["valid"],
        "findings": [finding["kind"] for finding in stage["findings"]],
        "arrivals_per_s_at_server": round((len(served) - 1) / span_s, 2) if span_s else None,
        "peak_streams_at_server": truth["peak_streams"],
        "output_tokens_per_s": round(stage["output_tokens_per_s"]),
        "requested_tokens": [stage["requested_input_tokens"], stage["requested_output_tokens"]],
        "send_lag_p99_ms": round(stage["send_lag_ms"]["p99"], 3),
        "timing_error_bound_ms": round(stage["timing_error_ms"], 3),
        "ttft_p50_error_ms": round(stage["ttft_ms"]["p50"] - percentile(ttfts, 0.5), 3),
        "ttft_p99_error_ms": round(stage["ttft_ms"]["p99"] - percentile(ttfts, 0.99), 3),
        "itl_p99_error_ms": round((stage["itl_ms"]["p99"] or 0) - truth["itl_p99_ms"], 3),
        **own_errors,
        "worker_cpu_share": round(stage["client"]["cpu_share"], 2),
        "start_s": round(served[0][0] - began, 2),
        "peak_mb": round(peak_mb),
    }


def errors_of_requests(run, truth):
    """Each request's TTFT against its own true one. Those that had to connect count that time on purpose."""
    import pyarrow.parquet

    true_ttft_ms = {round(arrival_s, 6): ttft_ms for arrival_s, ttft_ms, _, _ in truth["requests"]}
    errors, excesses, connected = [], [], 0
    for record in pyarrow.parquet.read_table(run / "requests.parquet").to_pylist():
        connected += record["new_connection"]
        if record["status"] == "succeeded" and not record["new_connection"]:
            true_ms = true_ttft_ms[round(json.loads(record["server_fields"])["timings"]["arrival_s"], 6)]
            errors.append((record["event_ns"][0] - record["start_ns"]) / 1e6 - true_ms)
            excesses.append(errors[-1] - record["first_error_ns"] / 1e6)
    return {
        "new_connections": connected,
        "request_ttft_error_p99_ms": round(percentile(errors, 0.99), 3),
        "beyond_own_bound_p99_ms": round(percentile(excesses, 0.99), 3),
        "beyond_own_bound_max_ms": round(max(excesses), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ttft-ms", type=float, default=50)
    parser.add_argument("--itl-ms", type=float, default=10)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--paired", action="store_true", help="also hold each request against its own truth")
    parser.add_argument("flags", nargs="+")
    take_client_core()
    print(json.dumps(measure(**vars(parser.parse_args()))))
