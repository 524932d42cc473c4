"""Two real Ray nodes and a server in three network namespaces, against a local run. Needs root and scripts/setup-ray.

python benchmarks/cluster.py [--requests N] [--loss kill|cable|head]
"""

import argparse
import json
import signal
import sys
import time
from pathlib import Path
from statistics import median

sys.path[0:1] = [str(Path(__file__).resolve().parents[1] / "tests")]

from cluster.lab import ITL_MS, TTFT_MS, bodies, clock_errors_ns, open_lab, stages  # noqa: E402
from support.cli import wait_until  # noqa: E402


def compare(lab, requests):
    load = [{"concurrency": 32}, {"rate": 100}, {"rate": 200, "concurrency": 8}]
    # Several chunks of data, in a folder that the far node cannot see.
    rows = [json.dumps({"prompt": f"{row} " + "incomprehensibilities " * 500}) for row in range(requests)]
    (data := lab.files / "prompts.jsonl").write_text("\n".join(rows))
    flags = ["--url", lab.url, "--salt", "same", "--keep-text", "--data", data, "--output-tokens", 16]
    flags += ["--requests", requests, "--workers", 2, "--set", f"load.stages={json.dumps(load)}"]
    local, spread = (lab.start(*flags, *more).wait(600) for more in ([], ["--ray", lab.ray]))
    assert (local.code, spread.code) == (0, 0), spread.output
    assert bodies(spread) == bodies(local)
    print(f"{len(bodies(spread)):,} requests, each equal to the local run's")
    for name, run in (("local", local), ("ray", spread)):
        for stage in run.summary["stages"]:
            server = stage["server"]
            assert (stage["input_tokens"], stage["output_tokens"]) == (server["prompt_tokens"], server["output_tokens"])
            lag = stage["send_lag_ms"]
            print(
                f"{name:5} {stage['load']}: {stage['requests_per_s']:.1f} requests/s, "
                f"send lag {lag['p50']:.2f} / {lag['p99']:.2f} ms, valid: {stage['valid']}"
            )
    print(f"The totals equal the server's, which is set to a TTFT of {TTFT_MS} ms and gaps of {ITL_MS} ms")
    for name, run, worker in (("local", local, 1), ("near node", spread, 0), ("far node", spread, 1)):
        own = [row for row in run.requests().to_pylist() if row["worker"] == worker and row["stage"] == 1]
        ttft = median(row["event_ns"][0] - row["start_ns"] for row in own) / 1e6
        tpot = median(row["last_ns"] - row["event_ns"][0] for row in own) / 15e6
        print(f"{name}: median TTFT {ttft:.2f} ms, TPOT {tpot:.2f} ms")
    errors = clock_errors_ns(spread)
    assert all(error <= bound for error, bound in errors)
    print(
        "Clock offsets were wrong by at most {:.3f} ms, with bounds up to {:.3f} ms".format(
            *(max(column) / 1e6 for column in zip(*errors, strict=True))
        )
    )
    spans = {stage["index"]: (stage["start_ns"], stage["end_ns"]) for stage in stages(spread)}
    for row in spread.requests().to_pylist():
        assert spans[row["stage"]][0] <= row["start_ns"] < row["end_ns"] <= spans[row["stage"]][1]


def disturb(lab, what, act, code):
    run = lab.start_loading("--concurrency", 8)
    began, wall = time.monotonic(), time.time()
    act(run)
    run.wait()
    assert run.code == code, run.output
    ended_s, exited_s = (run.out / "manifest.json").stat().st_mtime - wall, time.monotonic() - began
    # A node that was killed cannot remove its own scratch folder.
    wait_until(lambda: not [left for left in lab.leftovers() if not ("killed" in what and isinstance(left, Path))])
    print(
        f"{what}: ended in {ended_s:.1f} s, exit {code} at {exited_s:.1f} s, "
        f"nodes clean by {time.monotonic() - began:.1f} s"
    )
    print(f"  {run.summary['ended']}\n  {run.summary['stages'][0]['requests']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="in each of three stages")
    parser.add_argument("--loss", choices=["kill", "cable", "head"], default="kill")
    options = parser.parse_args()
    with open_lab() as lab:
        compare(lab, options.requests)
        disturb(lab, "Ctrl-C", lambda run: run.process.send_signal(signal.SIGINT), 130)
        losses = {
            "kill": ("Far node killed", lambda _: lab.far_node.kill()),
            "cable": ("Far node cut off", lambda _: lab.far.ip("link set eth0 down")),
            "head": ("Head node killed", lambda _: lab.head_node.kill()),
        }
        disturb(lab, *losses[options.loss], 3)


if __name__ == "__main__":
    main()
