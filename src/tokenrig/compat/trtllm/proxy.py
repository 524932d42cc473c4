"""A config for `trtllm-serve disaggregated` as a plan."""

from tokenrig.compat.plan_keys import Keys, filled
from tokenrig.compat.trtllm.config import Proxy, Role
from tokenrig.compat.trtllm.context import Context
from tokenrig.compat.trtllm.workers import routers, with_transfer

_PROXY_KEYS = (
    "max_retries",
    "schedule_style",
    "conditional_disagg_config",
    "perf_metrics_max_requests",
    "return_perf_metrics",
    "perf_metrics_output_dir",
    "num_workers",
    "disagg_coordinator_url",
    "server_keep_alive_timeout",
    "node_id",
    "otlp_config",
    "allow_request_chat_template",
    "gen_strip_message_history",
    "gen_tokids_ctxbytes",
)
_FOR_WORKERS_TOO = ("perf_metrics_max_requests", "perf_metrics_output_dir", "return_perf_metrics")
_LOOPBACK = ("localhost", "127.0.0.1")
_MEMORY = "free_gpu_memory_fraction"


def proxy_plan(config: Proxy, context: Context) -> Keys:
    rest, prefill, decode = config.rest, config.context_servers, config.generation_servers
    if not config.model:
        raise context.error("model: is missing, and tokenrig starts the workers too; add `model: NAME`")
    if rest.pop("disagg_cluster", None):
        context.note("disagg_cluster: is not used, since the proxy is given its workers' addresses")
    own = {key: value for key, value in rest.items() if key in _PROXY_KEYS}
    shared = {key: value for key, value in rest.items() if key not in own or key in _FOR_WORKERS_TOO}
    if own.get("perf_metrics_output_dir"):
        shared["return_perf_metrics"] = True
    deployment = {
        "engine": "trtllm",
        "model": context.model(config.model),
        "host": config.hostname not in _LOOPBACK and config.hostname,
        "port": config.port,
        "prefill": _role(prefill, shared, context),
        "decode": _role(decode, shared, context),
        "router": filled({"options": own | routers(prefill.router, decode.router)}),
    }
    if both := sorted(set(prefill.urls) & set(decode.urls)):
        context.note(f"{', '.join(both)}: serves both roles; here each role has a worker and GPUs of its own")
    context.note("the file holds no workload or load; add them, or give flags")
    plan = {"deployment": with_transfer(filled(deployment))}
    if prefill.num_instances:
        return plan
    context.note("no context servers: the proxy invents the first token, so the output is not checked")
    return plan | {"output_check": False}


def _role(role: Role, shared: Keys, context: Context) -> Keys:
    if not role.num_instances:
        return {"count": 0}
    options = shared | role.rest
    cache = options.get("kv_cache_config") or {}
    if _MEMORY in options and isinstance(cache, dict):
        options["kv_cache_config"] = {_MEMORY: options.pop(_MEMORY)} | cache
    if role.urls:
        context.note("urls: are not used, since workers get free ports")
    if hosts := sorted({url.rpartition(":")[0] for url in role.urls} - set(_LOOPBACK)):
        context.note(f"workers on {', '.join(hosts)}: start on this machine until their role has hosts and a wrapper")
    return {"count": role.num_instances} | filled({"options": options})
