"""The keys that are accepted and have no effect."""

from collections.abc import Iterator

from tokenrig.compat.inference_perf.config import Config

_NO_CAP = "tokenrig has no hidden cap, and sends every request when it is due"
_REPLAY = {
    "default_max_tokens": "a call with no recorded length asks for 64 tokens",
    "override_tool_call_max_tokens": "a tool call asks for its recorded length",
    "inject_random_session_id": "recorded text is sent as it is",
    "predecessor_wait_timeout_sec": "a call waits until those before it end",
}
NO_EFFECT = {
    "api.session_token_header_key": "response headers are not sent back",
    "load.num_workers": "the number of workers follows the load and the CPUs",
    "load.worker_max_concurrency": _NO_CAP,
    "load.worker_max_tcp_connections": _NO_CAP,
    "load.request_retries": "nothing is retried, and a failed connection is a failed request",
    "load.request_retry_backoff_sec": "nothing is retried",
    "load.stage_teardown_grace_seconds": "a stage that is stopped cancels its requests at once",
    "tokenizer.load_timeout": "set HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT instead",
    "metrics.prometheus.google_managed": "the server's own /metrics is read instead",
    "data.use_chat_template": "prompts are sent without the template; use api.type chat",
    "data.visionarena.max_images_per_request": "every image of a row is sent",
    "data.visionarena.insertion_point": "images come before the text",
    **{f"data.{kind}_trace_replay.{key}": why for kind in ("otel", "weka") for key, why in _REPLAY.items()},
    "data.otel_trace_replay.attribute_to_header_map": "attributes are not sent as headers",
    "data.otel_trace_replay.attribute_to_label_map": "requests have no labels",
    "data.weka_trace_replay.use_think_time_only": "think_time is used only where there is no api_time",
    "data.weka_trace_replay.default_block_size": "a trace without block_size has blocks of 64",
    "data.weka_trace_replay.datagen_workers": "prompts are built as they are needed",
}


def idle_notes(config: Config) -> Iterator[str]:
    for key, why in NO_EFFECT.items():
        *sections, name = key.split(".")
        block: object = config
        for section in sections:
            block = getattr(block, section, None)
        if name in getattr(block, "model_fields_set", ()) and getattr(block, name):
            yield f"{key}: has no effect; {why}"
