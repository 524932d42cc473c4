"""An entry of the per-request file."""

import json

import numpy as np

from tokenrig.compat.inference_perf.config import Config
from tokenrig.compat.inference_perf.reports.media import FIGURES
from tokenrig.compat.inference_perf.reports.requests import LATENCIES, Json, Request, answer_times
from tokenrig.record.model import RequestRecord


def entry(config: Config, record: RequestRecord, request: Request) -> Json:
    fields = config.report.request_lifecycle.per_request_fields
    made: Json = {"start_time": request.start, "end_time": request.end}
    if fields.request:
        made["request"] = record.request_body or ""
    if fields.response:
        made["response"] = request.error.error_msg if request.error else _response(config, record, request)
    if fields.info:
        made["info"] = _info(config, record, request)
    if fields.computed_metrics and not request.error:
        limits = config.api.slo_seconds()
        made["computed_metrics"] = {
            **{key: request.latency(name) for key, name in LATENCIES.items()},
            "inter_token_latencies": np.diff(request.token_times).tolist(),
            "input_tokens": request.input_tokens,
            "output_tokens": request.client_tokens,
            "ttft_slo_sec": limits.get("ttft"),
            "tpot_slo_sec": limits.get("tpot"),
        }
    return made | {"error": request.error._asdict() if request.error else None}


def _info(config: Config, record: RequestRecord, request: Request) -> Json:
    media = {kind: {"count": len(items), "instances": items} for kind, items in request.media.items()}
    times = [] if request.error else request.token_times.tolist()
    reply: Json = {"output_tokens": request.client_tokens, "server_usage": _usage(request)}
    if config.api.streaming:
        if config.report.request_lifecycle.per_request_fields.response_chunks:
            reply["response_chunks"] = []
        reply |= {"chunk_times": answer_times(record).tolist(), "output_token_times": times}
    shared = config.data.shared_prefix
    multi_turn = config.data.type == "conversation_replay" or (shared and shared.enable_multi_turn_chat)
    turn = {"user_session": f"user_session_{record.conversation}", "chat_round": record.call}
    return {
        "request_metrics": {"text": {"input_tokens": request.input_tokens}, **dict.fromkeys(FIGURES), **media},
        "response_metrics": None if request.error else reply,
        "extra_info": turn if multi_turn else {},
        "lora_adapter": request.adapter,
        "graph_event_id": f"event_{record.call}" if request.session else None,
        "labels": {},
        "input_tokens": request.input_tokens,
        # Where older versions had them, and llm-d-benchmark's plots still look.
        "output_tokens": request.client_tokens,
        "output_token_times": times,
    }


def _usage(request: Request) -> Json | None:
    usage: Json = {}
    if request.input_from_server:
        usage["prompt_tokens"] = request.input_tokens
    if request.server_tokens is not None:
        usage["completion_tokens"] = request.server_tokens
    if len(usage) == 2:
        usage["total_tokens"] = sum(usage.values())
    if request.cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": request.cached_tokens}
    return usage or None


def _response(config: Config, record: RequestRecord, request: Request) -> str:
    """The reply as one body or one event, since the bytes that carried it are not kept."""
    text = record.reply_text or ""
    chat = {"delta" if config.api.streaming else "message": {"role": "assistant", "content": text}}
    choice = {
        "index": 0,
        **({"text": text} if config.api.type == "completion" else chat),
        "finish_reason": record.finish_reason,
    }
    body = json.dumps({"choices": [choice], "usage": _usage(request)})
    return f"data: {body}\n\ndata: [DONE]\n\n" if config.api.streaming else body
