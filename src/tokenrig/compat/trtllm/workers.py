"""Engine configs as parts of a deployment."""

import math
import os

from tokenrig.compat.plan_keys import Keys, filled
from tokenrig.compat.trtllm import document
from tokenrig.compat.trtllm.config import Server
from tokenrig.compat.trtllm.context import Context

TRANSCEIVER = "cache_transceiver_config"
_HARNESS_KEYS = ("mode", "concurrency", "disagg_run_type", "gpus", "gpus_per_node", "match_mode", "client_configs")
_TRANSFERS = ("NIXL", "UCX", "MPI", "MOONCAKE")


def variables(*texts: str) -> dict[str, str]:
    words = (word.partition("=") for text in texts for word in text.split())
    return {name: value for name, equals, value in words if equals}


def inner(options: Keys, section: str, key: str) -> str:
    holder = options.get(section)
    return value if isinstance(holder, dict) and isinstance(value := holder.get(key), str) else ""


def worker(server: Server, env: dict[str, str], gpus_per_node: int, context: Context) -> Keys:
    context.unused("a server", [key for key in server.rest if key in _HARNESS_KEYS])
    own = {key: value for key, value in server.rest.items() if key not in _HARNESS_KEYS}
    options = _base_options(server.extra_llm_api_config_path, context) | own
    if draft := inner(options, "speculative_config", "speculative_model"):
        options["speculative_config"] = options["speculative_config"] | {"speculative_model": context.under_root(draft)}
    if (balancer := inner(options, "moe_config", "load_balancer")) and not os.path.isabs(balancer):
        if found := context.in_repository(balancer):
            options["moe_config"] = options["moe_config"] | {"load_balancer": str(found)}
        else:
            context.note(f"moe_config.load_balancer {balancer}: was not found; run from TensorRT-LLM's repository")
    sizes = [options.get(f"{kind}_parallel_size") for kind in ("tensor", "pipeline", "context")]
    gpus = math.prod(size for size in sizes if isinstance(size, int))
    if 0 < gpus_per_node < gpus:
        context.note(f"a worker needs {gpus} GPUs, and a node has {gpus_per_node}; give it a wrapper such as srun")
    if server.backend != "pytorch":
        options = {"backend": server.backend} | options
    return filled(
        {"gpus": options.get("world_size"), "options": options, "env": env | variables(server.server_env_var)}
    )


def _base_options(name: str, context: Context) -> Keys:
    if not name:
        return {}
    if not (found := context.in_repository(name)):
        context.note(
            f"extra_llm_api_config_path {name}: was not found, so the cases that need it cannot run; "
            "convert or run this file from TensorRT-LLM's repository"
        )
        return {"extra_llm_api_config_path": name}  # which the engine refuses to start with
    options = document.read(found).data or {}
    if not isinstance(options, dict):
        raise context.error(f"extra_llm_api_config_path: {found} must hold engine options, each written `key: value`")
    return options


def with_transfer(deployment: Keys) -> Keys:
    """Move the roles' backend to `transfer`, where a matrix or --set can change it for both."""
    roles = {name: deployment[name] for name in ("prefill", "decode") if name in deployment}
    backends = {inner(role.get("options", {}), TRANSCEIVER, "backend") for role in roles.values() if role["count"]}
    if len(backends) != 1 or (backend := backends.pop()) not in _TRANSFERS:
        return deployment
    for name, role in roles.items():
        if role["count"]:
            options = dict(role["options"])
            if others := {key: value for key, value in options.pop(TRANSCEIVER).items() if key != "backend"}:
                options[TRANSCEIVER] = others
            roles[name] = role | {"options": options}
    return deployment | {"transfer": backend.lower()} | roles


def routers(context_router: Keys, generation_router: Keys) -> Keys:
    both = {"context_servers": context_router, "generation_servers": generation_router}
    return {section: {"router": router} for section, router in filled(both).items()}
