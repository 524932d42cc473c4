"""Each client's printed block, and the figures of its result file."""

import math
from collections import Counter
from typing import Any

import numpy as np

from tokenrig.compat.bench_serve.figures import Figures, Floats
from tokenrig.compat.bench_serve.options import Options
from tokenrig.report.text import clean

_WIDTH = 50
_SECTIONS = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": ("E2EL incl. Client Queue", "Queue-inclusive End-to-end Latency"),
}
_STATISTICS: dict[str, Any] = {"mean": np.mean, "median": np.median, "std": np.std, "min": np.min, "max": np.max}
_LABELS = {"mean": "Mean", "median": "Median", "std": "Std Dev", "min": "Min", "max": "Max"}
_DECODED = "Avg Decoded Tokens per Iter"


class Block:
    def __init__(self, figures: Figures, options: Options) -> None:
        self.figures = figures
        self.options = options
        self.lines: list[str] = []
        self.result: dict[str, Any] = {}

    def title(self, text: str, fill: str = "-") -> None:
        self.lines.append(f"{text:{fill}^{_WIDTH}}")

    def row(self, label: str, value: float, key: str | None = None, shown: bool = True, digits: int = 2) -> None:
        if shown:
            text = str(value) if isinstance(value, int) else f"{value:.{digits}f}"
            self.lines.append(f"{label + ':':<40} {text:<10}")
        if key:
            self.result[key] = value

    def totals(self, goodput_key: str, tokens_shown: bool = True) -> None:
        figures = self.figures
        self.row("Benchmark duration (s)", figures.duration, "duration")
        self.row("Total input tokens", figures.input_tokens, "total_input_tokens")
        self.row("Total generated tokens", figures.output_tokens, "total_output_tokens", tokens_shown)
        self.row("Request throughput (req/s)", figures.per_second(len(figures.good)), "request_throughput")
        self.result[goodput_key] = goodput = figures.goodput(self.options.goodput_ms)
        if goodput is not None:
            self.row("Request goodput (req/s)", goodput)
        rate = figures.per_second(figures.output_tokens)
        self.row("Output token throughput (tok/s)", rate, "output_throughput", tokens_shown)

    def section(self, title: str, label: str, key: str, sample: Floats, statistics: tuple[str, ...]) -> None:
        self.title(title)
        for name in statistics:
            shown = name != "std" or not self.options.vllm
            self.row(f"{_LABELS[name]} {label}", _statistic(name, sample), f"{name}_{key}", shown)
        for percent in self.options.percentiles:
            word = int(percent) if percent.is_integer() else percent
            self.row(f"P{word} {label}", _percentile(percent, sample), f"p{word}_{key}")

    def latencies(self, available: list[str]) -> None:
        for metric in available:
            if metric in self.options.metrics:
                label, title = _SECTIONS[metric]
                sample = self.figures.sample_ms(metric)
                self.section(title, f"{label} (ms)", f"{metric}_ms", sample, ("mean", "median", "std"))

    def each(self, **fields: str) -> None:
        self.result |= {key: [getattr(one, name) for one in self.figures.all] for key, name in fields.items()}

    def details(self, **fields: str) -> None:
        if self.options.args.save_detailed:
            self.each(input_lens="input_tokens", output_lens="output_tokens", ttfts="ttft")
            self.result["itls"] = [np.diff(outcome.events).tolist() for outcome in self.figures.all]
            self.each(**fields, generated_texts="text", errors="error")


def _statistic(name: str, sample: Floats) -> float:
    return float(_STATISTICS[name](sample)) if len(sample) else 0.0


def _percentile(percent: float, sample: Floats) -> float:
    return float(np.percentile(sample, percent)) if len(sample) else 0.0


def vllm_block(figures: Figures, options: Options) -> Block:
    block, args = Block(figures, options), options.args
    tokens, paced = not args.skip_tokenizer_init, math.isfinite(args.request_rate)
    if errors := [outcome.error for outcome in figures.all if outcome.error]:
        block.lines.append("Failed requests during benchmark run detected (capping to 10):")
        block.lines += [f"Error {number}: {clean(error)}" for number, error in enumerate(errors[:10])]
    block.title(" Serving Benchmark Result ", "=")
    block.row("Successful requests", len(figures.good), "completed")
    block.row("Failed requests", figures.failed, "failed")
    if args.max_concurrency:
        block.row("Maximum request concurrency", args.max_concurrency)
    block.row("Request rate configured (RPS)", args.request_rate, shown=paced)
    block.totals("request_goodput", tokens)
    peak_events, peak_requests = figures.peaks()
    block.row("Peak output token throughput (tok/s)", peak_events, "max_output_tokens_per_s", tokens)
    block.row("Peak concurrent requests", float(peak_requests))
    total = figures.per_second(figures.input_tokens + figures.output_tokens)
    block.row("Total token throughput (tok/s)", total, "total_token_throughput", tokens)
    block.result |= {"max_concurrent_requests": peak_requests, "rtfx": 0.0}
    block.each(latencies="e2el", queue_times="queued")
    block.details(start_times="start")
    queueing = ["client_queue_time", *["e2el_including_client_queue"] * paced] if args.max_concurrency else []
    block.latencies([*["ttft", "tpot", "itl"] * tokens, "e2el", *queueing])
    _speculation(block, figures.counter_changes("vllm:spec_decode_num_"))
    block.title("", "=")
    return block


def _speculation(block: Block, grown: dict[tuple[str, str], float]) -> None:
    names = ("drafts", "draft_tokens", "accepted_tokens", "verified_tokens")
    drafts, drafted, accepted, verified = (int(grown.get((name, ""), 0)) for name in names)
    if drafted <= 0:
        return
    block.title("Speculative Decoding")
    block.row("Acceptance rate (%)", 100 * accepted / drafted, "spec_decode_acceptance_rate")
    block.row("Acceptance length", 1 + accepted / drafts if drafts else 0.0, "spec_decode_acceptance_length")
    block.row("Drafts", drafts, "spec_decode_num_drafts")
    block.row("Draft tokens", drafted, "spec_decode_draft_tokens")
    block.row("Accepted tokens", accepted, "spec_decode_accepted_tokens")
    block.row("Verified tokens", verified, "spec_decode_verified_tokens")
    counts = sorted(
        (int(position), count)
        for (name, position), count in grown.items()
        if name == "accepted_tokens_per_pos" and position.isdecimal() and drafts
    )
    block.result["spec_decode_per_position_acceptance_rates"] = rates = [count / drafts for _, count in counts]
    if rates:
        block.lines.append("Per-position acceptance (%):")
    for position, rate in enumerate(rates):
        block.row(f"  Position {position}", 100 * rate)


def trtllm_block(figures: Figures, options: Options, energy: list[tuple[float, float] | None]) -> Block:
    block, good = Block(figures, options), figures.good
    kinds = Counter(outcome.kind for outcome in figures.all if outcome.kind)
    block.lines += [f"Error type: {kind}, Count: {count} requests" for kind, count in kinds.items()]
    block.lines.append(failures := f"Total failed requests: {figures.failed}")
    block.title(" Serving Benchmark Result ", "=")
    block.row("Total requests", figures.planned)
    block.row("Successful requests", len(good), "completed")
    block.row("Failed requests", figures.failed)
    block.totals("request_goodput:")
    total = figures.per_second(figures.input_tokens + figures.output_tokens)
    block.row("Total Token throughput (tok/s)", total, "total_token_throughput")
    speeds = np.array([outcome.output_tokens / outcome.e2el for outcome in good if outcome.e2el > 0])
    block.row("User throughput (tok/s)", _statistic("mean", speeds), "user_throughput")
    if figures.failed:
        block.lines += [f"{'!FAILED REQUESTS!':=^63}", failures, f"{'=!CHECK LOG FOR ERRORS!':=^63}"]
    decoded = np.array([outcome.decoded_per_iter for outcome in good])
    block.result["avg_decoded_tokens_per_iter"] = {name: _statistic(name, decoded) for name in _STATISTICS} | {
        "percentiles": {f"p{percent}": _percentile(percent, decoded) for percent in options.percentiles}
    }
    if _statistic("mean", decoded) > 0:
        block.section(_DECODED, _DECODED, "avg_decoded_tokens_per_iter", decoded, tuple(_STATISTICS))
    block.details(e2els="e2el")
    block.latencies(["ttft", "tpot", "itl", "e2el"])
    match energy:
        case [(before, since), (after, until)] if after > before and until > since:
            _energy(block, float(after - before), until - since)
    block.title("", "=")
    return block


def _energy(block: Block, joules: float, seconds: float) -> None:
    rows = {
        "total_energy_j": ("Total Energy (J)", joules),
        "output_tps_per_w": ("Output Tokens per Second per Watt (tps/W)", block.figures.output_tokens / joules),
        "total_gpu_power_w": ("Total GPU Power (W)", joules / seconds),
    }
    block.title(" Energy Metrics ")
    for label, value in rows.values():
        block.row(label, value, digits=4)
    block.result["energy"] = {key: value for key, (_, value) in rows.items()}
