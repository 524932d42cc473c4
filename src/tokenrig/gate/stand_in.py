"""Making a case fit a small machine: the simulator for its engine, and smaller sizes. Both edit a plan's data."""

import os
from collections.abc import Callable
from typing import Any

from tokenrig.plan.schema import Plan

Keys = dict[str, Any]

# The keys of `target` that say where a server is and how to reach it, rather than what it is sent.
OF_THE_SERVER = (
    "url",
    "urls",
    "balance",
    "source_addresses",
    "model",
    "api_key",
    "headers",
    "proxy",
    "tls",
    "context_length",
)
_MOST_SIM_WORKERS = 4  # of each role; each is a process
_OF_THE_MODEL = ("tokenizer", "trust_remote_code", "token_ids", "models")
# Scaling stops here: a chat template needs room, and the time per token needs several tokens.
_LEAST_TOKENS = {"input_tokens": 16, "output_tokens": 8, "prefix_tokens": 16, "conversation_prefix_tokens": 16}
_COUNTS = ("concurrency", "requests", "conversations", "warmup_requests")


def simulate(plan: Plan, keys: Keys, note: Callable[[str], None]) -> None:
    deployment = plan.deployment
    if deployment and deployment.engine == "sim":
        return
    note(f"--sim: the simulator stands in for {deployment.engine if deployment else 'the URL'}, without its options.")
    keys["deployment"] = {"engine": "sim"}
    if deployment and deployment.prefill and deployment.decode:
        for name, role in (("prefill", deployment.prefill), ("decode", deployment.decode)):
            count = min(max(role.count, 1), _MOST_SIM_WORKERS)
            keys["deployment"][name] = {"count": count}
            if count != role.count:
                note(f"--sim: {name}.count is {count} rather than {role.count}.")
    dropped = [name for name in ("hardware", "server_metrics") if keys.pop(name, None)]
    if isinstance(keys.get("output_check"), list):  # the simulator knows no answers
        del keys["output_check"]
        dropped.append("the questions of output_check")
    dropped += [f"target.{name}" for name in OF_THE_SERVER if keys.get("target", {}).pop(name, None)]
    for traffic in _traffics(keys):
        dropped += [f"workload.{name}" for name in _OF_THE_MODEL if traffic.pop(name, None)]
        data = traffic.get("data") or {}
        if data.get("format") == "trtllm" or not all(map(os.path.exists, data.get("path") or ())):
            del traffic["data"]
            dropped.append("workload.data (prompts are random)")
    if dropped:
        note(f"--sim: left out, as they belong to the real server or model: {', '.join(dict.fromkeys(dropped))}.")


def scale_down(keys: Keys, factor: float, note: Callable[[str], None]) -> None:
    for traffic in _traffics(keys):
        if traffic.get("data"):
            note("--scale: the lengths in a data file stay as they are.")
        for name in _LEAST_TOKENS.keys() & traffic.keys():
            traffic[name] = _lengths(traffic[name], factor, _LEAST_TOKENS[name])
    load = keys.get("load", {})
    for holder in (load, *(load.get("stages") or ())):
        for name in holder.keys() & _COUNTS:
            holder[name] = _smaller(holder[name], factor, 1)


def _traffics(keys: Keys) -> list[Keys]:
    workload = keys.get("workload", {})
    return [workload, *(workload.get("mix") or ())]


def _smaller(value: Any, factor: float, least: int) -> Any:
    if isinstance(value, list):
        return list(dict.fromkeys(_smaller(item, factor, least) for item in value))
    return value and max(min(value, least), round(value * factor))


def _lengths(value: Any, factor: float, least: int) -> Any:
    if not isinstance(value, dict):
        return _smaller(value, factor, least)
    if "mix" in value:
        return {"mix": [item | {"value": _lengths(item["value"], factor, least)} for item in value["mix"]]}
    levels = {name: _smaller(value[name], factor, least) for name in value.keys() & {"min", "max", "mean", "location"}}
    return value | levels | {name: value[name] * factor for name in value.keys() & {"std", "scale", "shift"}}
