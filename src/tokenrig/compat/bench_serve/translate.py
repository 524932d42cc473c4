"""From a client's flags to the target and the load of a plan."""

import math
import os
from typing import Any

from tokenrig.compat.bench_serve.options import Options
from tokenrig.compat.plan_keys import without_nulls
from tokenrig.errors import TokenrigError
from tokenrig.plan.read import read_plan
from tokenrig.plan.schema import Plan
from tokenrig.plan.target import implied_api

_ENDPOINTS = {"chat": "/v1/chat/completions", "completions": "/v1/completions", "responses": "/v1/responses"}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_FLAG_OF = {
    "target.url": "--base-url, --host or --port",
    "target.headers": "--header",
    "target.body": "--extra-body",
    "target.api_key": "OPENAI_API_KEY",
    "load.rate": "--request-rate",
    "load.burstiness": "--burstiness",
    "load.concurrency": "--max-concurrency",
    "load.warmup_requests": "--num-warmups",
    "workload.models": "--lora-modules",
    "seed": "--seed",
}


def _base_url(options: Options) -> str:
    args = options.args
    host = f"[{args.host}]" if ":" in args.host and not args.host.startswith("[") else args.host
    return str(args.base_url or f"http://{host}:{args.port}")


def make_plan(options: Options, workload: dict[str, Any], requests: int) -> Plan:
    args = options.args
    if args.lora_modules:
        workload = workload | {"models": dict.fromkeys(args.lora_modules, 1)}
    sections = {"target": _target(options), "load": _load(options, requests), "workload": workload}
    keys = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
    keys |= {"seed": args.seed, "keep_text": args.save_detailed}
    return read_plan({}, without_nulls(keys), _FLAG_OF)


def _target(options: Options) -> dict[str, Any]:
    args, api = options.args, options.api
    url = _base_url(options) + (_ENDPOINTS[api] if api == "chat" and not options.vllm else args.endpoint)
    if implied_api(url) != api:
        raise TokenrigError(f"--backend {args.backend} needs an --endpoint such as {_ENDPOINTS[api]}")
    body: dict[str, Any] = {} if options.vllm else {"temperature": 0.0}
    if api == "completions":
        body |= {"repetition_penalty": 1.0} | ({} if args.logprobs is None else {"logprobs": args.logprobs})
    body |= {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None} | (args.extra_body or {})
    nulls = [name for name, value in body.items() if value is None]
    return {
        "url": url,
        "api": api,
        "model": args.served_model_name or args.model,
        "api_key": os.environ.get("OPENAI_API_KEY") or None,
        "headers": options.headers,
        "stream": not args.non_streaming,
        "body": body,
        "null_fields": [*nulls, "logprobs"] if api == "completions" else nulls,
        "content_parts": api == "chat",
        "ignore_eos": args.ignore_eos,
        "max_tokens_field": "max_completion_tokens" if api == "chat" else None,
        "keep_alive": options.vllm,
        "proxy": "env",
        "tls.insecure": args.insecure,
    }


def _load(options: Options, requests: int) -> dict[str, Any]:
    args = options.args
    load = {
        "requests": requests,
        "concurrency": args.max_concurrency and min(args.max_concurrency, requests),
        "warmup_requests": args.num_warmups if options.vllm else int(not args.no_test_input),
    }
    if args.self_timed:
        return load | {"speedup": 1.0}
    if math.isinf(args.request_rate):
        return load | {"concurrency": load["concurrency"] or requests}
    load["rate"] = args.request_rate
    if args.burstiness == 1:
        return load
    return load | ({"arrival": "constant"} if math.isinf(args.burstiness) else {"burstiness": args.burstiness})
