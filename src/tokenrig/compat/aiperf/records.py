"""One of our records, by AIPerf's definitions."""

import uuid
from dataclasses import dataclass
from http.client import responses
from itertools import pairwise
from typing import Any

import msgspec

from tokenrig.compat.aiperf.catalog import METRICS, is_floor
from tokenrig.record.model import WARMUP, RequestRecord

CANCELLED = 499


@dataclass(frozen=True)
class Rules:
    limits: dict[str, float]
    server_counts: bool  # input lengths as the server counts them, with the chat template
    run_id: str
    epoch_ns: int
    warmed_up: bool


def is_exported(record: RequestRecord) -> bool:
    """Not those that were never sent, or were cut off by the run's end."""
    return record.status == "succeeded" or is_error(record)


def is_error(record: RequestRecord) -> bool:
    return record.status == "failed" or record.kind == "planned"


def times_ns(record: RequestRecord) -> tuple[int, int, int]:
    """When it was released, when it began, and its last content or its failure."""
    start = record.start_ns or record.origin_ns or 0
    end = record.end_ns if is_error(record) else record.last_ns
    return start - (record.send_lag_ns or 0), start, end or start


def request_metrics(record: RequestRecord, rules: Rules) -> dict[str, Any]:
    # A later turn holds live replies, whose length only the server has counted.
    counted = record.input_source == "server" and (rules.server_counts or record.call > 0)
    isl = record.input_tokens if counted else record.requested_input_tokens
    if is_error(record):
        return {"error_isl": isl} if isl else {}
    values = _lengths(record, isl, compare=not counted) | _timings(record, isl)
    values["http_req_data_sent"] = record.request_bytes and record.request_bytes / 1024
    values["http_req_connection_reused"] = int(not record.new_connection)
    values = {tag: value for tag, value in values.items() if value is not None}
    if rules.limits:
        met = (
            tag in values and (values[tag] >= limit if is_floor(tag) else values[tag] <= limit)
            for tag, limit in rules.limits.items()
        )
        values["good_request_count"] = int(all(met))
    return values


def _lengths(record: RequestRecord, isl: int | None, compare: bool) -> dict[str, Any]:
    osl, asked, reasoning = record.output_tokens or None, record.requested_output_tokens, _reasoning_tokens(record)
    prompt = record.input_tokens if record.input_source == "server" else None
    completion = osl if record.output_source == "server" else None
    return {
        "input_sequence_length": isl,
        "output_sequence_length": osl,
        "output_token_count": osl and max(0, osl - (reasoning or 0)),
        "reasoning_token_count": reasoning or None,
        "osl_mismatch_diff_pct": (osl - asked) / asked * 100 if osl and asked else None,
        "usage_prompt_tokens": prompt,
        "usage_completion_tokens": completion,
        "usage_reasoning_tokens": reasoning,
        "usage_total_tokens": prompt and prompt + (completion or 0),
        "usage_prompt_cache_read_tokens": record.cached_tokens,
        "usage_prompt_tokens_diff_pct": abs(prompt - isl) / isl * 100 if compare and prompt and isl else None,
    }


def _reasoning_tokens(record: RequestRecord) -> int | None:
    if not record.server_fields or "reasoning_tokens" not in record.server_fields:
        return record.hidden_tokens or None
    try:
        usage = msgspec.json.decode(record.server_fields)["usage"]
        details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or usage
        return int(details["reasoning_tokens"])
    except (msgspec.DecodeError, KeyError, TypeError, AttributeError, ValueError):
        return None


def _timings(record: RequestRecord, isl: int | None) -> dict[str, Any]:
    _, start, end = times_ns(record)
    events, osl, latency = record.event_ns, record.output_tokens, (end - start) / 1e6
    values: dict[str, Any] = {
        "request_latency": latency,
        "e2e_output_token_throughput": osl / latency * 1000 if osl and latency else None,
    }
    if not events:
        return values
    ttft, decode = (events[0] - start) / 1e6, (end - events[0]) / 1e6
    gaps = [(later - earlier) / 1e6 for earlier, later in pairwise(events)]
    # A reply that came in one event shows nothing of the time between its tokens.
    per_token = decode / (osl - 1) if gaps and osl and osl > 1 else None
    return values | {
        "time_to_first_token": ttft,
        "time_to_first_output_token": record.first_answer_ns and (record.first_answer_ns - start) / 1e6,
        "time_to_second_token": gaps[0] if gaps else None,
        "decode_duration": decode,
        "inter_chunk_latency": gaps or None,
        "inter_token_latency": per_token,
        "output_token_throughput_per_user": 1000 / per_token if per_token else None,
        "prefill_throughput_per_user": isl / ttft * 1000 if isl and ttft else None,
    }


def error_details(record: RequestRecord) -> dict[str, Any]:
    if record.status == "cancelled":
        return {"code": CANCELLED, "type": "RequestCancellationError", "message": "Request cancelled as planned"}
    kind, message = record.kind or "error", record.message or ""
    if kind.startswith("http_") and record.http_status:
        return {"code": record.http_status, "type": responses.get(record.http_status, kind), "message": message}
    return {"type": kind, "message": message}


def record_line(record: RequestRecord, number: int, values: dict[str, Any], rules: Rules) -> bytes:
    released, start, end = (rules.epoch_ns + at for at in times_ns(record))
    phase = "warmup" if record.stage == WARMUP else "profiling"
    conversation = uuid.uuid5(uuid.NAMESPACE_OID, f"{rules.run_id}/{record.stage}/{record.conversation}")
    metadata = {
        "session_num": number,
        "x_request_id": uuid.uuid5(conversation, str(record.call)),
        "x_correlation_id": conversation,
        "root_correlation_id": conversation,
        "conversation_id": f"session_{record.conversation:06d}",
        "turn_index": record.call,
        "credit_issued_ns": released,
        "request_start_ns": start,
        "request_end_ns": end,
        "worker_id": f"worker_{record.worker}",
        "record_processor_id": "tokenrig",
        "benchmark_phase": phase,
        "phase_index": int(rules.warmed_up and phase == "profiling"),
        "phase_name": phase,
        "phase_kind": phase,
        "was_cancelled": record.status == "cancelled",
        "context_overflow_skip": False,
        "agent_depth": 0,
    }
    if phase == "profiling":
        metadata["profiling_index"] = 0
    if record.status == "cancelled":
        metadata["cancellation_time_ns"] = end
    metrics = {tag: {"value": value, "unit": METRICS[tag][1]} for tag, value in values.items()}
    line = {"metadata": metadata, "metrics": metrics} | ({"error": error_details(record)} if is_error(record) else {})
    return msgspec.json.encode(line) + b"\n"
