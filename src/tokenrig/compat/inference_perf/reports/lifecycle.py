"""The summary, stage and adapter files."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenrig.compat.inference_perf.config import Config
from tokenrig.compat.inference_perf.reports.failures import by_label
from tokenrig.compat.inference_perf.reports.figures import latencies, per_second, spread, window
from tokenrig.compat.inference_perf.reports.goodput import goodput
from tokenrig.compat.inference_perf.reports.media import FIGURES
from tokenrig.compat.inference_perf.reports.requests import LATENCIES, Json, Request
from tokenrig.record.model import StageRecord


class Asked(NamedTuple):
    """A stage's load, as inference-perf states it."""

    rate: float
    concurrency: int | None = None
    timeout: float | None = None


def asked_of(config: Config, number: int, stage: StageRecord) -> Asked:
    if config.load.sweep or number >= len(config.load.stages):
        return Asked(float(stage.load.get("rate") or 0))
    given = config.load.stages[number].model_dump()
    if config.load.type == "concurrent":
        return Asked(float(given["num_requests"]), given["concurrency_level"])
    if config.load.type == "trace_session_replay":
        return Asked(float(given["session_rate"] or 0), given["concurrent_sessions"], given["timeout"])
    return Asked(float(given["rate"]))


def lifecycle(config: Config, requests: Sequence[Request], asked: Asked | None = None) -> Json:
    report = config.report.request_lifecycle
    failed = [request for request in requests if request.error]
    errors = ((each.error.label, each.error.error_msg, each.session) for each in requests if each.error)
    return {
        "benchmark_time_seconds": window(requests),
        "load_summary": _load(requests, asked, report.percentiles),
        "successes": _successes(config, [request for request in requests if not request.error], window(requests)),
        "failures": {
            "count": len(failed),
            "request_latency": spread(latencies(failed, "request_latency"), report.percentiles),
            **_prompts(failed, report.percentiles),
            "by_label": by_label(errors, report.max_error_messages),
        },
    }


def _load(requests: Sequence[Request], asked: Asked | None, percentiles: Sequence[float]) -> Json:
    load: Json = {"count": len(requests), "schedule_delay": spread([each.delay for each in requests], percentiles)}
    if asked:
        sending = max(each.start for each in requests) - min(each.start for each in requests)
        achieved = per_second(len(requests), sending)
        load |= {"send_duration": sending, "requested_rate": asked.rate, "achieved_rate": achieved}
        if asked.concurrency is not None:
            load["concurrency"] = asked.concurrency
    return load


def _successes(config: Config, done: Sequence[Request], seconds: float) -> Json:
    percentiles = config.report.request_lifecycle.percentiles
    read, written = sum(each.input_tokens for each in done), sum(each.tokens for each in done)
    totals = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written, "requests": len(done)}
    totals |= {f"{kind}s": sum(len(each.media.get(kind, ())) for each in done) for kind in FIGURES}
    outputs = [each.client_tokens if each.server_tokens is None else each.server_tokens for each in done]
    streamed = (each for each in done if len(each.token_times) and each.server_tokens is not None)
    good = goodput(config, done)
    return {
        "count": len(done),
        "latency": {key: spread(latencies(done, name), percentiles) for key, name in LATENCIES.items()},
        "throughput": {f"{name}_per_sec": per_second(total, seconds) for name, total in totals.items()},
        "request_size_bytes": spread([each.size for each in done], percentiles),
        **{kind: _media(done, kind, percentiles) for kind in FIGURES},
        **_prompts(done, percentiles),
        "output_len": spread([each.client_tokens for each in done], percentiles),
        "output_tokens": {"total": float(sum(outputs)), **(spread(outputs, percentiles) or {})},
        "token_count_mismatches": sum(len(each.token_times) != each.server_tokens for each in streamed),
        "client_fallback_requests": {
            "prompt": sum(not each.input_from_server for each in done),
            "output": sum(each.server_tokens is None for each in done),
        },
        **({"goodput_metrics": good} if good else {}),
    }


def _prompts(requests: Sequence[Request], percentiles: Sequence[float]) -> Json:
    """Under 0.6.1's key, which llm-d-benchmark reads, and under 0.7.0's."""
    lengths = spread([each.input_tokens for each in requests], percentiles)
    total = float(sum(each.input_tokens for each in requests))
    cached = float(sum(each.cached_tokens or 0 for each in requests))
    split = {"total": total, "cached": cached, "uncached": max(total - cached, 0.0)}
    return {"prompt_len": lengths, "prompt_tokens": split | (lengths or {})}


def _media(requests: Sequence[Request], kind: str, percentiles: Sequence[float]) -> Json:
    found = [request.media.get(kind, []) for request in requests]
    samples: dict[str, Sequence[float]] = {"count": [len(items) for items in found]}
    samples |= {name: [item[name] for items in found for item in items if name in item] for name in FIGURES[kind]}
    return {name: spread(values, percentiles) for name, values in samples.items()}
