"""A perf-sanity client as the target, workload and load of a plan."""

import os

from tokenrig.compat.plan_keys import Keys, uniform
from tokenrig.compat.trtllm.config import Client
from tokenrig.compat.trtllm.context import Context

# What the harness's client always does.
TARGET: Keys = {"api": "completions", "ignore_eos": True, "keep_alive": False, "body": {"temperature": 0.0}}


def client_name(client: Client) -> str:
    return client.name or f"con{client.concurrency}_iter{client.iterations}_isl{client.isl}_osl{client.osl}"


def client_keys(client: Client, model: str, context: Context) -> Keys:
    if client.benchmark_client:
        raise context.error(
            "benchmark_client: agentx is not converted; remove it, and give the trace as workload.data in the result"
        )
    context.unused("client_configs", client.rest)
    chat = client.backend == "openai-chat"
    target: Keys = ({"api": "chat"} if chat else {}) | ({} if client.streaming else {"stream": False})
    workload: Keys = {"tokenizer": model} | ({"trust_remote_code": True} if client.trust_remote_code else {})
    if client.dataset_file in ("", "<dataset_file>") or client.use_nv_sa_benchmark:
        workload |= _random(client, context) | ({} if chat or client.use_nv_sa_benchmark else {"token_ids": True})
    else:
        workload["data"] = _data(client.dataset_file, context)
    load = {"concurrency": client.concurrency, "requests": client.concurrency * client.iterations}
    return ({"target": target} if target else {}) | {"workload": workload, "load": load}


def _random(client: Client, context: Context) -> Keys:
    ratio = client.random_range_ratio
    low, high = (ratio, 1.0) if client.use_nv_sa_benchmark else (1 - ratio, 1 + ratio)
    if client.use_nv_sa_benchmark:
        context.note("use_nv_sa_benchmark: as in that client, data is random, and lengths run from ratio x length up")
    elif client.dataset_file:
        context.note("dataset_file: is a placeholder, so prompts are random, as in the harness")

    def lengths(length: int) -> int | Keys:
        return uniform(max(1, int(length * low)), int(length * high))

    return {"input_tokens": lengths(client.isl), "output_tokens": lengths(client.osl)}


def _data(name: str, context: Context) -> Keys:
    path = context.under_root(name)
    context.note("dataset_file: its rows set the lengths, repeat if too few, and are sent with their system message")
    if not os.path.exists(path):
        context.note(
            f"dataset_file {path}: was not found, and a run fails without it, where the harness would send random "
            "data; give --models-root"
        )
    return {"path": path, "format": "trtllm", "shuffle": True}
