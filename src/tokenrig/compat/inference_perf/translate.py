"""A config as the data of one plan, with notes on whatever differs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenrig.compat.inference_perf.config import Config, Server
from tokenrig.compat.inference_perf.document import PLACEHOLDER
from tokenrig.compat.inference_perf.idle import idle_notes
from tokenrig.compat.inference_perf.stages import load_keys
from tokenrig.compat.inference_perf.workloads import workload_keys
from tokenrig.compat.plan_keys import Keys, filled, without_nulls
from tokenrig.errors import TokenrigError
from tokenrig.plan.read import read_plan
from tokenrig.plan.schema import Plan

_APIS = {"completion": "completions", "chat": "chat", "anthropic_messages": "messages"}
_GOODPUT = {"ttft": "ttft", "tpot": "tpot", "request_latency": "e2e"}
_MATCHER = re.compile(r"""\s*(\w+)\s*=\s*(["'])([^"'\\]*)\2\s*""")
_MOCK_REPLY_MS = 1000


@dataclass(frozen=True)
class Translation:
    data: Keys
    notes: list[str]

    def plan(self, overrides: Mapping[str, Any] = {}) -> Plan:
        try:
            return read_plan(self.data, overrides)
        except TokenrigError as error:
            raise TokenrigError(f"the config cannot be run; in the plan that it becomes, {error}") from None


def translate(config: Config) -> Translation:
    if not (server := config.server):
        raise TokenrigError("server: is missing; give server.base_url")
    notes = list(idle_notes(config))
    workload = _tokenizer(config, server) | workload_keys(config, notes)
    if adapters := config.load.lora_traffic_split:
        workload["models"] = {}
        for adapter in (adapter for adapter in adapters if adapter.split):
            workload["models"][adapter.name] = workload["models"].get(adapter.name, 0) + adapter.split
    workload |= _response_format(config, notes)
    target = _target(config, server, workload, notes)
    data = {
        "target": target,
        "deployment": _mock(target, workload, notes) if server.type == "mock" else None,
        "workload": workload,
        "load": load_keys(config, workload, notes),
        "server_metrics": _prometheus(config, server),
        "goodput": _goodput(config, notes),
        "seed": _seed(config),
    }
    return Translation(filled(data), notes)


def _tokenizer(config: Config, server: Server) -> Keys:
    section = config.tokenizer
    name = section and section.pretrained_model_name_or_path
    model = server.model_name or ""
    # A served name without an owner is rarely on the hub, and lengths can be calibrated without a tokenizer.
    if not name and server.type != "mock" and ("/" in model or PLACEHOLDER.search(model)):
        name = model
    if not name:
        return {}
    return {"tokenizer": name} | ({"trust_remote_code": True} if section and section.trust_remote_code else {})


def _response_format(config: Config, notes: list[str]) -> Keys:
    if not (wanted := config.api.response_format):
        return {}
    if config.api.type == "anthropic_messages":
        notes.append("api.response_format: has no effect on anthropic_messages")
        return {}
    schema = {"json_schema": {"name": wanted.name, "schema": wanted.json_schema or {}}}
    return {"response_format": {"type": wanted.type} | (schema if wanted.type == "json_schema" else {})}


def _target(config: Config, server: Server, workload: Keys, notes: list[str]) -> Keys:
    api = _APIS[config.api.type]
    has_media = workload.keys() & {"images", "video", "audio", "mix"}
    if config.data.type == "shared_prefix" and api == "chat" and not has_media:
        notes.append("api.type: shared_prefix without media goes to /v1/completions, as it does in inference-perf")
        api = "completions"
    replay = getattr(config.data, config.data.type) if config.data.type.endswith("_trace_replay") else None
    has_pair = server.cert_path and server.key_path
    if not has_pair and (server.cert_path or server.key_path):
        notes.append("server.cert_path and server.key_path: one has no effect without the other")
    keys = {
        "url": None if server.type == "mock" else server.base_url,
        "model": replay.static_model_name if replay and replay.use_static_model else server.model_name or None,
        "api": api,
        "stream": config.api.streaming,
        "ignore_eos": None if api == "messages" and server.ignore_eos else server.ignore_eos,
        "max_tokens_field": None if api == "messages" else "max_tokens",
        "api_key": server.api_key or None,
        "headers": config.api.headers or None,
        "conversation_header": config.api.session_id_header_key,
        "timeout": config.load.request_timeout,
        "tls": {"cert_file": server.cert_path, "key_file": server.key_path} if has_pair else None,
    }
    return without_nulls(keys)


def _mock(target: Keys, workload: Keys, notes: list[str]) -> Keys:
    notes.append("server.type: mock is tokenrig's simulator, which answers in one second")
    adapters = [*workload.get("models", ()), *workload.get("data", {}).get("model_map", {}).values()]
    options = {"model": target.get("model"), "adapters": adapters, "ttft_ms": _MOCK_REPLY_MS}
    return {"engine": "sim", "options": filled(options)}


def _prometheus(config: Config, server: Server) -> Keys:
    section = config.metrics.prometheus if config.metrics and config.metrics.type == "prometheus" else None
    if not (section and section.url) or server.type == "mock":
        return {}
    labels = {"model_name": server.model_name} if server.model_name and server.type != "tgi" else {}
    for number, text in enumerate(section.filters):
        if not (match := _MATCHER.fullmatch(text)):
            raise TokenrigError(f'metrics.prometheus.filters[{number}]: only name="value" is supported; rewrite it')
        labels[match[1]] = match[3]
    keys = {"url": section.url, "labels": labels, "wait": section.scrape_interval + 2}
    return {"prometheus": filled(keys)}


def _goodput(config: Config, notes: list[str]) -> list[str]:
    limits = (config.report.goodput.constraints if config.report.goodput else {}) | config.api.slo_seconds()
    if limits.keys() & {"itl", "ntpot"}:
        notes.append("report.goodput: limits on itl and ntpot count only in inference-perf's report files")
    if limits.keys() - {*_GOODPUT, "itl", "ntpot"}:
        notes.append(f"report.goodput: only {', '.join(_GOODPUT)}, itl and ntpot have an effect")
    return [f"{ours} <= {limits[theirs] * 1000:.10g}ms" for theirs, ours in _GOODPUT.items() if theirs in limits]


def _seed(config: Config) -> int:
    seed = getattr(getattr(config.data, config.data.type, None), "seed", None)
    if seed is None:
        seed = config.load.base_seed if "base_seed" in config.load.model_fields_set else 0
    return int(seed % 2**63)
