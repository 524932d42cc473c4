"""The same load for each benchmark client: its command, and a reader of its TTFT and gap figures (p50, p99)."""

import json
from pathlib import Path

TOKENIZER = "openai-community/gpt2"
INPUT, OUTPUT = 128, 256


def load(path):
    return json.loads(Path(path).read_text())


def tokenrig(exe, url, streams, requests, out):
    def read():
        stage = load(out / "run/summary.json")["stages"][0]
        return [stage[m][p] for m in ("ttft_ms", "itl_ms") for p in ("p50", "p99")]

    return (
        f"{exe} run --url {url} --model referee --tokenizer {TOKENIZER} --api completions "
        f"--input-tokens {INPUT} --output-tokens {OUTPUT} --concurrency {streams} "
        f"--requests {requests} --out {out}/run"
    ), read


def vllm(exe, url, streams, requests, out):
    def read():
        result = load(out / "r.json")
        return [result[f"{p}_{m}_ms"] for m in ("ttft", "itl") for p in ("median", "p99")]

    return (
        f"{exe} bench serve --backend openai --base-url {url} --model referee --tokenizer {TOKENIZER} "
        f"--dataset-name random --random-input-len {INPUT} --random-output-len {OUTPUT} "
        f"--max-concurrency {streams} --num-prompts {requests} --ignore-eos --disable-tqdm "
        f"--save-result --result-dir {out} --result-filename r.json"
    ), read


def aiperf(exe, url, streams, requests, out):
    def read():
        result = load(out / "profile_export_aiperf.json")
        return [result[m][p] for m in ("time_to_first_token", "inter_chunk_latency") for p in ("p50", "p99")]

    return (
        f"{exe} profile --url {url} --model referee --tokenizer {TOKENIZER} --endpoint-type completions "
        f"--streaming --isl {INPUT} --osl {OUTPUT} --concurrency {streams} --request-count {requests} "
        f"--artifact-dir {out} --ui-type none --no-gpu-telemetry --no-server-metrics"
    ), read


def inference_perf(exe, url, streams, requests, out):
    def fixed(n):
        return {"min": n, "max": n, "mean": n, "std_dev": 0, "total_count": requests}

    def read():
        latency = load(out / "summary_lifecycle_metrics.json")["successes"]["latency"]
        return [1e3 * latency[m][p] for m in ("time_to_first_token", "inter_token_latency") for p in ("median", "p99")]

    config = {
        "load": {
            "type": "concurrent",
            "num_workers": 1,
            "worker_max_concurrency": streams,
            "stages": [{"num_requests": requests, "concurrency_level": streams}],
        },
        "api": {"type": "completion", "streaming": True},
        "server": {"type": "vllm", "model_name": "referee", "base_url": url},
        "tokenizer": {"pretrained_model_name_or_path": TOKENIZER},
        "data": {"type": "random", "input_distribution": fixed(INPUT), "output_distribution": fixed(OUTPUT)},
        "storage": {"local_storage": {"path": str(out)}},
    }
    (out / "config.yml").write_text(json.dumps(config))
    return f"{exe} --config_file {out}/config.yml", read


def guidellm(exe, url, streams, requests, out):
    def read():  # it reports a mean gap for each request, not the gaps themselves
        metrics = load(out / "r.json")["benchmarks"][0]["metrics"]
        ttft = metrics["time_to_first_token_ms"]["successful"]["percentiles"]
        return [ttft["p50"], ttft["p99"], None, None]

    return (
        f"{exe} run --backend kind=openai_http,target={url},model=referee,request_format=/v1/completions "
        f"--profile kind=concurrent,streams={streams} --constraint kind=max_requests,count={requests} "
        f"--tokenizer kind=hf_auto,model={TOKENIZER} --disable-progress --output kind=json,path={out}/r.json "
        f"--data kind=synthetic_text,prompt_tokens={INPUT},output_tokens={OUTPUT}"
    ), read


CLIENTS = {
    "tokenrig": tokenrig,
    "vllm-rs": vllm,
    "vllm": vllm,
    "aiperf": aiperf,
    "inference-perf": inference_perf,
    "guidellm": guidellm,
}
