"""The same configs through inference-perf 0.7.0 and through tokenrig, on the fixed-timing simulator.

python benchmarks/differential/inference_perf.py PATH/TO/inference-perf

Its environment needs matplotlib, without which its --analyze draws nothing.
"""

import argparse
import json
import tempfile
from pathlib import Path

import yaml
from common import ITL_MS, TOKENRIG, TTFT_MS, Verdict, recorded_server, run_tool

from tokenrig.workload.tokenizer import load_tokenizer

OUTPUT_TOKENS = 16
LOADS = {
    "constant": [{"rate": 4, "duration": 3}, {"rate": 6, "duration": 2}],
    "concurrent": [{"concurrency_level": 2, "num_requests": 12}],
}
# The keys of older versions, which only we write; events' raw text and a pool of lengths, which only they keep.
KNOWN_GAPS = (
    "data.*.total_count",
    "*.prompt_len",
    "[].info.output_tokens",
    "[].info.output_token_times",
    "[].info.response_metrics.response_chunks[]",
)
COUNTS = (
    "load_summary.count",
    "successes.count",
    "failures.count",
    "successes.output_tokens.total",
    "successes.output_len.mean",
    "successes.token_count_mismatches",
    "successes.goodput_metrics.good_requests",
)
LATENCIES = {
    "time_to_first_token": TTFT_MS,
    "time_per_output_token": ITL_MS,
    "inter_token_latency": ITL_MS,
    "request_latency": TTFT_MS + ITL_MS * (OUTPUT_TOKENS - 1),
}


def config(url, tokenizer, load):
    def fixed(tokens):
        return {"min": tokens, "max": tokens, "mean": tokens, "std_dev": 0}

    return {
        "api": {"type": "completion", "streaming": True, "headers": {"x-slo-ttft-ms": "1000"}},
        "server": {"type": "vllm", "base_url": url, "model_name": "sim"},
        "tokenizer": {"pretrained_model_name_or_path": tokenizer},
        "data": {"type": "synthetic", "input_distribution": fixed(64), "output_distribution": fixed(OUTPUT_TOKENS)},
        "load": {"type": load, "stages": LOADS[load], "num_workers": 1},
        "report": {
            "request_lifecycle": {"per_request": True, "per_request_fields": {"computed_metrics": True}},
            "goodput": {"constraints": {"tpot": 0.1}},
        },
        "storage": {"local_storage": {"path": "reports"}},
    }


def reports(folder):
    readers = {".json": json.loads, ".yaml": yaml.safe_load}
    return {file.name: readers[file.suffix](file.read_text()) for file in folder.iterdir() if file.suffix in readers}


def at(tree, path):
    for key in path.split("."):
        tree = tree[key]
    return tree


def markers(stdout):
    return [line for line in stdout.splitlines() if line.startswith("=== ")]


def compare(verdict, theirs, ours):
    verdict.equal("files", sorted(theirs), sorted(ours))
    for name in sorted(theirs.keys() & ours.keys() - {"validation.json"}):
        verdict.shape(name, theirs[name], ours[name], KNOWN_GAPS)
    verdict.equal("validation.json", *(sorted(side["validation.json"]) for side in (theirs, ours)))
    summaries = [side["summary_lifecycle_metrics.json"] for side in (theirs, ours)]
    for path in COUNTS:
        verdict.equal(path, *(at(side, path) for side in summaries))
    stages = [side["stage_0_lifecycle_metrics.json"]["load_summary"] for side in (theirs, ours)]
    for key in ("requested_rate", "concurrency"):
        verdict.equal(key, *(side.get(key) for side in stages))
    for name, true_ms in LATENCIES.items():
        verdict.latency(name, *(1000 * at(side, f"successes.latency.{name}.median") for side in summaries), true_ms)


def charts(command, folder):
    run_tool([*command, "--analyze", folder], folder)
    found = sorted(folder.glob("*.png"))
    for file in found:
        file.unlink()
    return [file.name for file in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", type=lambda path: Path(path).absolute())
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--load", choices=LOADS, action="append", help="By default, both.")
    args = parser.parse_args()
    tools = {"theirs": [args.executable], "ours": [*TOKENRIG, "compat", "inference-perf"]}
    verdict, count = Verdict(), load_tokenizer(args.tokenizer).count
    for load in args.load or LOADS:
        print(f"\n{load}")
        with tempfile.TemporaryDirectory() as temporary, recorded_server() as server:
            root, bodies, printed = Path(temporary), [], []
            (root / "config.yaml").write_text(yaml.safe_dump(config(server.url, args.tokenizer, load)))
            for side, command in tools.items():
                printed.append(markers(run_tool([*command, "--config_file", root / "config.yaml"], root / side)))
                bodies.append(server.take_bodies())
            verdict.bodies(*bodies)
            # The simulator's own counts are of words, and the tools choose different ones.
            verdict.equal("prompt tokens", *(sum(count(body["prompt"]) for body in side) for side in bodies))
            verdict.check(printed[0] == printed[1], f"markers on stdout: {' and '.join(str(len(p)) for p in printed)}")
            compare(verdict, *(reports(root / side / "reports") for side in tools))
            drawn = [charts(command, root / "ours" / "reports") for command in tools.values()]
            verdict.check(drawn[0], "the real --analyze accepts our folder")
            verdict.equal("charts", *drawn)
    verdict.finish()


if __name__ == "__main__":
    main()
