"""One cell of an AIPerf command as a plan."""

import secrets
from argparse import Namespace
from collections.abc import Iterator

from tokenrig.compat.aiperf import pairs
from tokenrig.compat.aiperf.flags import OWN_AFFAIRS, UNWRITTEN, given
from tokenrig.compat.aiperf.inputs import FlagKeys, is_replay, workload_keys
from tokenrig.errors import TokenrigError
from tokenrig.plan.read import read_plan
from tokenrig.plan.schema import Plan
from tokenrig.plan.target import implied_api

_DEFAULT_REQUESTS = 10
_GPU_MODES = ("dashboard", "pynvml", "amdsmi")
_SYNTHETIC_ONLY = (
    "--isl --isl-stddev --seq-dist --num-dataset-entries --num-prefix-prompts --prefix-prompt-length "
    "--shared-system-prompt-length --user-context-prompt-length --conversation-turn-mean --conversation-turn-stddev "
    "--conversation-turn-delay-mean --conversation-turn-delay-stddev"
)
_FILE_ONLY = "--isl-block-size --synthesis-max-isl --fixed-schedule-start-offset --fixed-schedule-end-offset"
_NEEDS = {
    "--num-prefix-prompts": "--prefix-prompt-length",
    "--prefix-prompt-length": "--num-prefix-prompts",
    "--osl-stddev": "--osl",
    "--arrival-pattern": "--request-rate",
    "--request-cancellation-delay": "--request-cancellation-rate",
    "--conversation-turn-delay-stddev": "--conversation-turn-delay-mean",
}


def to_plan(flags: Namespace) -> Plan:
    models = model_names(flags)
    tokenizer = flags.tokenizer or models[0]
    keys = _target_keys(flags) | workload_keys(flags) | _load_keys(flags) | _metrics_keys(flags)
    keys |= {
        "target.model": ("--model", models[0]),
        "workload.models": ("--model", models if len(models) > 1 else None),
        "workload.tokenizer": ("--tokenizer", None if tokenizer == "builtin" else tokenizer),
        "workload.trust_remote_code": ("--tokenizer-trust-remote-code", flags.tokenizer_trust_remote_code or None),
        "seed": ("--random-seed", secrets.randbits(31) if flags.random_seed is None else flags.random_seed),
    }
    base = {"workload": {"output_tokens": None}}  # without --osl there is no cap
    values = {key: value for key, (_, value) in keys.items() if value is not None}
    return read_plan(base, values, {key: flag for key, (flag, _) in keys.items()})


def model_names(flags: Namespace) -> list[str]:
    return list(dict.fromkeys(name.strip() for value in flags.model for name in value.split(",")))


def notes(flags: Namespace) -> Iterator[str]:
    """What was asked for and will not happen."""
    if own := given(flags, OWN_AFFAIRS):
        yield f"{', '.join(own)}: no effect; these tune AIPerf's own processes and display"
    if unwritten := given(flags, UNWRITTEN) + ["--export-level raw"] * (flags.export_level == "raw"):
        yield f"{', '.join(unwritten)}: no effect; those files are not written"
    has_data = flags.input_file or flags.public_dataset
    idle = _FILE_ONLY if not flags.input_file else ""
    idle += f" {_SYNTHETIC_ONLY}" if has_data else ""
    idle += " --isl --isl-stddev --osl --osl-stddev" if flags.seq_dist and not has_data else ""
    if unused := given(flags, dict.fromkeys(idle.split())):
        yield f"{', '.join(unused)}: no effect with this kind of input"
    for flag in given(flags, _NEEDS):
        if flag not in unused and not given(flags, [_NEEDS[flag]]):
            yield f"{flag}: no effect without {_NEEDS[flag]}"
    is_one_turn = (flags.conversation_turn_mean or 1) == 1 and not flags.conversation_turn_stddev
    if flags.conversation_turn_delay_mean and is_one_turn and not has_data:
        yield "--conversation-turn-delay-mean: no effect on a single turn"
    if flags.synthesis_speedup_ratio and not is_replay(flags):
        yield "--synthesis-speedup-ratio: no effect, since no trace is replayed"
    if flags.tokenizer == "builtin":
        yield "--tokenizer builtin: not available, so prompt lengths are calibrated against the server's counts"
    if modes := [mode for mode in flags.gpu_telemetry if mode in _GPU_MODES]:
        yield f"--gpu-telemetry {' '.join(modes)}: no effect; give the URL of a DCGM exporter"


def _target_keys(flags: Namespace) -> FlagKeys:
    api, body = flags.endpoint_type, pairs.extra_inputs(flags.extra_inputs)
    if flags.streaming and isinstance(options := body.get("stream_options"), dict):
        options.setdefault("include_usage", True)
    urls = [_url(flags, url) for url in dict.fromkeys(flags.url or ["http://localhost:8000"])]
    cap = "max_tokens" if flags.use_legacy_max_tokens else "max_completion_tokens"
    return {
        "target.url": ("--url", None if urls[1:] else urls[0]),
        "target.urls": ("--url", urls if urls[1:] else None),
        "target.balance": ("--url", "sticky" if urls[1:] else None),
        "target.api": ("--endpoint-type", api),
        "target.stream": ("--streaming", flags.streaming),
        "target.api_key": ("--api-key", flags.api_key),
        "target.headers": ("--header", pairs.headers(flags.header) or None),
        "target.conversation_header": ("--session-header", flags.session_header),
        "target.body": ("--extra-inputs", body or None),
        "target.null_fields": ("--extra-inputs", [name for name, value in body.items() if value is None] or None),
        "target.ignore_eos": ("--extra-inputs", False),
        "target.max_tokens_field": ("--use-legacy-max-tokens", cap if api == "chat" else None),
        "target.timeout": ("--request-timeout-seconds", flags.request_timeout_seconds),
        "target.keep_alive": ("--connection-reuse-strategy", flags.connection_reuse_strategy != "never"),
    }


def _url(flags: Namespace, url: str) -> str:
    if not flags.endpoint:
        return url
    path = "/" + flags.endpoint.lstrip("/")
    if implied_api(path) != flags.endpoint_type:
        raise TokenrigError(f"--endpoint: only a path that ends as the {flags.endpoint_type} API's does is supported")
    base, mark, query = url.partition("?")
    base = base.rstrip("/").removesuffix(path)
    return f"{base.removesuffix('/v1') if path.startswith('/v1/') else base}{path}{mark}{query}"


def _load_keys(flags: Namespace) -> FlagKeys:
    replay, rate = is_replay(flags), flags.request_rate
    if replay and rate is not None:
        raise TokenrigError(
            "--request-rate conflicts with the trace's own times; remove it, or add --no-fixed-schedule"
        )
    if flags.concurrency_ramp_duration if rate else flags.request_rate_ramp_duration:
        flag = "--concurrency-ramp-duration" if rate else "--request-rate-ramp-duration"
        raise TokenrigError(f"{flag}: only the rate of an open loop, or else the concurrency, can ramp; remove it")
    concurrency = 1 if flags.concurrency is None and not (replay or rate) else flags.concurrency
    smoothness = flags.arrival_smoothness
    if smoothness is None and flags.arrival_pattern == "gamma":
        smoothness = 1.0
    ramp_flag = "--request-rate-ramp-duration" if rate else "--concurrency-ramp-duration"
    speedup = 1.0 if flags.synthesis_speedup_ratio is None else flags.synthesis_speedup_ratio
    keys: FlagKeys = {
        "load.concurrency": ("--concurrency", concurrency),
        "load.rate": ("--request-rate", rate),
        "load.speedup": ("--synthesis-speedup-ratio", speedup if replay else None),
        "load.arrival": ("--arrival-pattern", flags.arrival_pattern if rate else None),
        "load.burstiness": ("--arrival-smoothness", smoothness),
        "load.ramp": (ramp_flag, flags.request_rate_ramp_duration or flags.concurrency_ramp_duration),
        "load.warmup_requests": ("--warmup-request-count", flags.warmup_request_count),
        "load.warmup_duration": ("--warmup-duration", flags.warmup_duration),
        "load.reset_cache": ("--reset-kv-cache", flags.reset_kv_cache),
    }
    length: FlagKeys = {
        "load.requests": ("--request-count", flags.request_count),
        "load.conversations": ("--conversation-num", flags.conversation_num),
        "load.duration": ("--benchmark-duration", flags.benchmark_duration),
    }
    if replay or any(value is not None for _, value in length.values()):
        return keys | length
    return keys | {"load.requests": ("--request-count", _DEFAULT_REQUESTS)}


def _metrics_keys(flags: Namespace) -> FlagKeys:
    exporters = [url for url in flags.gpu_telemetry if url not in _GPU_MODES and not flags.no_gpu_telemetry]
    if flags.no_server_metrics and (exporters or flags.server_metrics):
        raise TokenrigError("--no-server-metrics also turns off the URLs of --server-metrics and --gpu-telemetry")
    return {
        "server_metrics.enabled": ("--no-server-metrics", not flags.no_server_metrics),
        "server_metrics.urls": ("--server-metrics", flags.server_metrics or None),
        "server_metrics.dcgm_urls": ("--gpu-telemetry", exporters or None),
    }
