"""AIPerf's command line. A flag is known by the first of its names; one that is not listed here is refused."""

import argparse
import math
from collections.abc import Callable, Iterable
from typing import Any

from tokenrig.compat.common import Parser
from tokenrig.errors import TokenrigError


def number(text: str) -> float:
    if not (math.isfinite(value := float(text)) and value >= 0):
        raise ValueError(text)
    return value


def _value(kind: Callable[[str], Any] = str, default: Any = None) -> dict[str, Any]:
    return {"type": kind, "default": default}


def _swept(kind: Callable[[str], Any]) -> dict[str, Any]:
    def numbers(text: str) -> list[Any]:
        return list(dict.fromkeys(kind(part) for part in text.split(",")))

    return {"type": numbers}


def _one_of(*choices: str, default: str | None = None) -> dict[str, Any]:
    return {"type": lambda text: text.lower().replace("-", "_"), "choices": choices, "default": default}


DATA_FORMATS = {
    "single_turn": "single_turn",
    "multi_turn": "multi_turn",
    "random_pool": "random_pool",
    "mooncake_trace": "mooncake",
    "bailian_trace": "bailian",
    "burst_gpt_trace": "burstgpt",
    "weka_trace": "weka",
}
_SWITCH: dict[str, Any] = {"action": "store_true"}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_ANY_NUMBER: dict[str, Any] = {"nargs": "*", "action": "extend", "default": []}
_FLAGS = {
    "--model -m --model-names": _SEVERAL,
    "--model-selection-strategy": _one_of("round_robin", "random"),
    "--url -u": _SEVERAL,
    "--url-strategy": _one_of("round_robin"),
    "--endpoint-type": _one_of("chat", "completions", "responses", "messages", "embeddings", default="chat"),
    "--endpoint --custom-endpoint": _value(),
    "--streaming": _SWITCH,
    "--header -H": _SEVERAL,
    "--api-key": _value(),
    "--session-header": _value(str, "X-Correlation-ID"),
    "--extra-inputs": _SEVERAL,
    "--request-timeout-seconds": _value(number),
    "--connection-reuse-strategy": _one_of("pooled", "never"),
    "--use-legacy-max-tokens": _SWITCH,
    "--use-server-token-count": _SWITCH,
    "--apply-chat-template": _SWITCH,
    "--tokenizer": _value(),
    "--tokenizer-revision": _one_of("main"),
    "--tokenizer-trust-remote-code": _SWITCH,
    "--concurrency": _swept(int),
    "--request-rate": _swept(number),
    "--arrival-pattern --request-rate-mode": _one_of("constant", "poisson", "gamma"),
    "--arrival-smoothness --vllm-burstiness": _value(number),
    "--request-count --num-requests": _swept(int),
    "--benchmark-duration": _swept(number),
    "--benchmark-grace-period": _value(float, math.inf),
    "--warmup-request-count --num-warmup-requests": _value(int),
    "--warmup-duration": _value(number),
    "--concurrency-ramp-duration": _value(number),
    "--request-rate-ramp-duration": _value(number),
    "--request-cancellation-rate": _value(number),
    "--request-cancellation-delay": _value(number, 0.0),
    "--failed-request-threshold": _value(number),
    "--isl --synthetic-input-tokens-mean --prompt-input-tokens-mean": _swept(int),
    "--isl-stddev --synthetic-input-tokens-stddev --prompt-input-tokens-stddev": _value(number),
    "--osl --output-tokens-mean --prompt-output-tokens-mean": _swept(int),
    "--osl-stddev --output-tokens-stddev --prompt-output-tokens-stddev": _value(number),
    "--seq-dist --sequence-distribution": _value(),
    "--num-dataset-entries --num-prompts": _value(int),
    "--dataset-sampling-strategy": _one_of("sequential", "shuffle", "random"),
    "--random-seed": _value(int),
    "--num-prefix-prompts --prefix-prompt-pool-size --prompt-prefix-pool-size": _value(int),
    "--prefix-prompt-length --prompt-prefix-length": _value(int),
    "--shared-system-prompt-length": _value(int),
    "--user-context-prompt-length": _value(int),
    "--conversation-num --num-conversations --num-sessions": _value(int),
    "--conversation-turn-mean --session-turns-mean": _value(int),
    "--conversation-turn-stddev --session-turns-stddev": _value(number),
    "--conversation-turn-delay-mean --session-turn-delay-mean": _value(number),
    "--conversation-turn-delay-stddev --session-turn-delay-stddev": _value(number),
    "--input-file": _value(),
    "--custom-dataset-type": _one_of(*DATA_FORMATS),
    "--public-dataset": _one_of("sharegpt"),
    "--fixed-schedule": _SWITCH,
    "--no-fixed-schedule": _SWITCH,
    "--fixed-schedule-auto-offset": _SWITCH,
    "--fixed-schedule-start-offset": _value(number),
    "--fixed-schedule-end-offset": _value(number),
    "--isl-block-size --prompt-input-tokens-block-size --synthetic-input-tokens-block-size": _value(int),
    "--synthesis-speedup-ratio": _value(number),
    "--synthesis-max-isl": _value(int),
    "--goodput": _SEVERAL,
    "--artifact-dir --output-artifact-dir": _value(),
    "--profile-export-file --profile-export-prefix": _value(),
    "--export-level --profile-export-level": _one_of("summary", "records", "raw", default="records"),
    "--server-metrics": _ANY_NUMBER,
    "--no-server-metrics": _SWITCH,
    "--gpu-telemetry": _ANY_NUMBER,
    "--no-gpu-telemetry": _SWITCH,
    "--reset-kv-cache": _SWITCH,
    "--reset-kv-cache-path": _one_of("/reset_prefix_cache"),
    "--num-profile-runs": _value(int, 1),
    "--confidence-level": _value(number, 0.95),
    "--profile-run-cooldown-seconds": _value(number, 0.0),
    "--parameter-sweep-mode": _one_of("repeated", "independent", default="repeated"),
}
# These tune AIPerf's own processes or display.
OWN_AFFAIRS = {
    "--ui --ui-type": _value(),
    "--log-level": _value(),
    "--verbose -v": _SWITCH,
    "--extra-verbose -vv": _SWITCH,
    "--no-sweep-table": _SWITCH,
    "--stats-interval": _value(),
    "--workers-max --max-workers": _value(),
    "--record-processors --record-processor-service-count": _value(),
    "--zmq-host": _value(),
    "--zmq-ipc-path": _value(),
    "--zmq-dual-bind": _SWITCH,
}
# These ask for files that are not written, and leave the load as it is.
UNWRITTEN = {
    "--slice-duration": _value(),
    "--server-metrics-formats": _SEVERAL,
    "--export-http-trace": _SWITCH,
    "--show-trace-timing": _SWITCH,
    "--export-outputs-json": _SWITCH,
    "--auto-plot": _SWITCH,
}


def parse_flags(args: list[str]) -> argparse.Namespace:
    parser = Parser(prog="tokenrig compat aiperf profile", allow_abbrev=False)
    for title, flags in (("flags", _FLAGS), ("accepted, with no effect", OWN_AFFAIRS | UNWRITTEN)):
        group = parser.add_argument_group(title)
        for names, options in flags.items():
            group.add_argument(*names.split(), **options)
    parsed, rest = parser.parse_known_args(args)
    # Values are not repeated, since one may be a key.
    if unknown := [word.partition("=")[0] for word in rest if word.startswith("-")]:
        raise TokenrigError(f"not supported: {', '.join(unknown)}; remove it (docs/differences.md has the list)")
    if rest:
        raise TokenrigError("a value follows no flag that takes it; quote values that hold spaces")
    if not parsed.model:
        raise TokenrigError("--model is required; give the name that the server knows")
    for flag, holds, rule in (
        ("--num-profile-runs", 1 <= parsed.num_profile_runs <= 10, "from 1 to 10"),
        ("--confidence-level", 0 < parsed.confidence_level < 1, "between 0 and 1"),
        ("--failed-request-threshold", (parsed.failed_request_threshold or 0) <= 1, "from 0 to 1"),
        ("--request-cancellation-rate", (parsed.request_cancellation_rate or 0) <= 100, "from 0 to 100"),
        ("--benchmark-grace-period", parsed.benchmark_grace_period >= 0, "of 0 or more"),
        ("--profile-run-cooldown-seconds", parsed.profile_run_cooldown_seconds <= 86_400, "up to 86400"),
    ):
        if not holds:
            raise TokenrigError(f"{flag} is out of range; give a number {rule}")
    return parsed


def given(flags: argparse.Namespace, entries: Iterable[str]) -> list[str]:
    """The first names of those among these flags that have a value."""
    names = [entry.split()[0] for entry in entries]
    return [name for name in names if getattr(flags, name[2:].replace("-", "_"))]
