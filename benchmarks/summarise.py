"""The time and peak memory of `tokenrig report` on a large run, and the size of its page.

python benchmarks/summarise.py [--requests 1000000] [--events 100]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MS = 1_000_000
RATE = 500
BATCH = 1000


def make_run(folder: Path, requests: int, events: int) -> None:
    import numpy as np

    from tokenrig.record.model import Manifest, RequestRecord, RunEnd, StageRecord, WorkerHealth
    from tokenrig.record.writer import RunWriter
    from tokenrig.version import __version__

    load = {"rate": RATE, "requests": requests}
    writer = RunWriter.create(str(folder))
    random = np.random.default_rng(0)
    now = end = 0
    for base in range(0, requests, BATCH):
        size = min(BATCH, requests - base)
        starts = now + random.exponential(1e9 / RATE, size).astype(np.int64).cumsum()
        gaps = random.lognormal(np.log(10 * MS), 0.3, (size, events))
        gaps[:, 0] *= 5
        stamps = starts[:, None] + gaps.astype(np.int64).cumsum(axis=1)
        now, end = int(starts[-1]), max(end, int(stamps.max()))
        same = {"stage": 0, "call": 0, "worker": 0, "status": "succeeded", "http_status": 200, "send_lag_ns": 50_000}
        same |= {"input_tokens": 1024, "requested_input_tokens": 1024, "input_source": "server"}
        same |= {"output_tokens": events, "requested_output_tokens": events, "output_source": "server"}
        writer.append(
            [
                RequestRecord(
                    conversation=number,
                    due_ns=start - 50_000,
                    start_ns=start,
                    origin_ns=start,
                    first_answer_ns=times[0],
                    last_ns=times[-1],
                    end_ns=times[-1],
                    event_ns=times,
                    **same,
                )
                for number, (start, times) in enumerate(zip(starts.tolist(), stamps.tolist(), strict=True), base)
            ]
        )
    writer.write_stage(StageRecord(0, load, 0, requests, requests, end, workers=[WorkerHealth(0)]))
    writer.write_manifest(
        Manifest(
            tokenrig=__version__,
            started_at="2026-01-01T00:00:00Z",
            plan={"load": load, "checks": ["ttft.p99 < 500ms"], "goodput": ["ttft < 80ms", "tpot < 11ms"]},
            seed=0,
            salt="benchmark",
            simulated=True,
            machine={},
            server={"url": "http://127.0.0.1:8000", "model": "made-up"},
            client={"workers": 1, "stamps": "kernel", "prompt_lengths": "exact"},
            stages=[load],
            end=RunEnd("finished"),
        )
    )
    writer.close()


def time_report(folder: Path) -> str:
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "tokenrig", "report", str(folder)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    if status:
        sys.exit("tokenrig report failed")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), peak {peak_mb:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--events", type=int, default=100, help="in each request")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "run"
        # In another process, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(make_run, folder, options.requests, options.events).result()
        print(f"{options.requests:,} requests, {options.requests * options.events:,} events")
        print(f"from the journal, with sealing: {time_report(folder)}", flush=True)
        print(f"from requests.parquet:          {time_report(folder)}")
        for name in ("requests.parquet", "report.html"):
            path = folder / name
            print(f"{name}: " + (f"{path.stat().st_size / 1e6:,.2f} MB" if path.exists() else "not written"))


if __name__ == "__main__":
    main()
