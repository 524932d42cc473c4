"""Each metric's tag, display name and unit."""

PER_USER = "tokens/sec/user"
RATE = "tokens/sec"

PER_REQUEST = {
    "time_to_first_token": ("Time to First Token", "ms"),
    "time_to_second_token": ("Time to Second Token", "ms"),
    "time_to_first_output_token": ("Time to First Output Token", "ms"),
    "request_latency": ("Request Latency", "ms"),
    "decode_duration": ("Decode Duration", "ms"),
    "inter_token_latency": ("Inter Token Latency", "ms"),
    "inter_chunk_latency": ("Inter Chunk Latency", "ms"),
    "output_token_throughput_per_user": ("Output Token Throughput Per User", PER_USER),
    "e2e_output_token_throughput": ("E2E Output Token Throughput", PER_USER),
    "prefill_throughput_per_user": ("Prefill Throughput Per User", PER_USER),
    "output_sequence_length": ("Output Sequence Length", "tokens"),
    "input_sequence_length": ("Input Sequence Length", "tokens"),
    "output_token_count": ("Output Token Count", "tokens"),
    "reasoning_token_count": ("Reasoning Token Count", "tokens"),
    "error_isl": ("Error Input Sequence Length", "tokens"),
    "osl_mismatch_diff_pct": ("OSL Mismatch Diff %", "%"),
    "usage_prompt_tokens": ("Usage Prompt Tokens", "tokens"),
    "usage_completion_tokens": ("Usage Completion Tokens", "tokens"),
    "usage_reasoning_tokens": ("Usage Reasoning Tokens", "tokens"),
    "usage_total_tokens": ("Usage Total Tokens", "tokens"),
    "usage_prompt_cache_read_tokens": ("Usage Prompt Cache Read Tokens", "tokens"),
    "usage_prompt_tokens_diff_pct": ("Usage Prompt Diff %", "%"),
    "http_req_data_sent": ("HTTP Data Sent", "KB"),
    "http_req_connection_reused": ("HTTP Connection Reused", "ratio"),
}
# Each total, the metric that it adds up, and its display name.
TOTALS = {
    "total_isl": ("input_sequence_length", "Total Input Sequence Length"),
    "total_osl": ("output_sequence_length", "Total Output Sequence Length"),
    "total_output_tokens": ("output_token_count", "Total Output Tokens"),
    "total_reasoning_tokens": ("reasoning_token_count", "Total Reasoning Tokens"),
    "total_error_isl": ("error_isl", "Total Error Input Sequence Length"),
    **{
        f"total_{tag}": (tag, f"Total {name}")
        for tag, (name, unit) in PER_REQUEST.items()
        if tag.startswith("usage_") and unit == "tokens"
    },
}
ERROR_ADJUSTED = ("request_latency", "time_to_first_token", "decode_duration", "inter_token_latency")
_OVER_TIME = {
    "effective_concurrency": "requests",
    "effective_decode_concurrency": "requests",
    "effective_prefill_concurrency": "requests",
    **{
        f"{span}_{name}": PER_USER if name.endswith("per_user") else RATE
        for span in ("effective", "active")
        for phase in ("decode", "prefill")
        for name in (f"{phase}_throughput", f"{phase}_throughput_per_user", "total_throughput")
    },
}
METRICS = {
    **PER_REQUEST,
    **{tag: (name, "tokens") for tag, (_, name) in TOTALS.items()},
    **{f"adj_{tag}": (f"{PER_REQUEST[tag][0]} (error-adjusted)", "ms") for tag in ERROR_ADJUSTED},
    **{tag: (tag.replace("_", " ").title(), unit) for tag, unit in _OVER_TIME.items()},
    **{f"replay_sched_lag_p{rank}": (f"Replay Schedule Lag p{rank}", "ms") for rank in (50, 90, 99)},
    "credit_to_start_latency": ("Credit-to-Start Latency", "ms"),
    "effective_latency": ("Effective Latency (CO-aware)", "ms"),
    "benchmark_duration": ("Benchmark Duration", "sec"),
    "output_token_throughput": ("Output Token Throughput", RATE),
    "input_token_throughput": ("Input Token Throughput", RATE),
    "total_token_throughput": ("Total Token Throughput", RATE),
    "request_throughput": ("Request Throughput", "requests/sec"),
    "request_count": ("Request Count", "requests"),
    "error_request_count": ("Error Request Count", "requests"),
    "completed_request_count": ("Completed Requests (Success + Error)", "requests"),
    "request_error_rate": ("Request Error Rate", "%"),
    "goodput": ("Goodput", "requests/sec"),
    "good_request_count": ("Good Request Count", "requests"),
    "good_request_fraction": ("GoodRequestFraction", "ratio"),
    "osl_mismatch_count": ("OSL Mismatch Count", "requests"),
    "overall_usage_prompt_cache_read_pct": ("Overall Usage Prompt Cache Read %", "%"),
}
GOODPUT_TAGS = [
    tag
    for tag in PER_REQUEST
    if tag != "inter_chunk_latency" and not tag.startswith(("error_", "usage_", "http_", "osl_"))
]


def is_floor(tag: str) -> bool:
    """Whether a goodput limit on it is the least allowed, and not the most."""
    return PER_REQUEST[tag][1] == PER_USER or tag.endswith(("_length", "_count"))
