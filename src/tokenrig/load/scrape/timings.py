"""TensorRT-LLM's per-request timings, as running totals that are stored like any counter."""

from collections import defaultdict
from urllib.parse import urlsplit

import msgspec

from tokenrig.load.scrape.fetch import Unavailable, fetch
from tokenrig.load.scrape.sources import Endpoint

_MAX_REPLY_BYTES = 64 << 20


class _Times(msgspec.Struct):
    arrival_time: float
    first_scheduled_time: float
    first_token_time: float
    server_first_token_time: float | None = None
    kv_cache_transfer_start: float | None = None
    kv_cache_transfer_end: float | None = None
    kv_cache_size: int | None = None


class _Metrics(msgspec.Struct):
    timing_metrics: _Times


class _Entry(msgspec.Struct):
    perf_metrics: _Metrics


class Timings:
    """Of one worker, which forgets each request once it has been read. No join is needed, so ids are not parsed."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float, timed_requests=0)

    def read(self, endpoint: Endpoint) -> dict[str, float]:
        """Empty if the worker does not give them."""
        parts = urlsplit(endpoint.url)
        root = parts.path.removesuffix("/metrics").removesuffix("/prometheus")
        try:
            body = fetch(endpoint.client, parts._replace(path=f"{root}/perf_metrics").geturl(), limit=_MAX_REPLY_BYTES)
            entries = msgspec.json.decode(body, type=list[_Entry])
        except (Unavailable, msgspec.DecodeError, ValueError, RecursionError):
            return {}
        for entry in entries:
            for name, value in _spans(entry.perf_metrics.timing_metrics).items():
                self._totals[name] += min(max(value, 0), 1e18)
        return dict(self._totals)


def _spans(times: _Times) -> dict[str, float]:
    start, end = times.kv_cache_transfer_start, times.kv_cache_transfer_end
    if not (start and end and times.kv_cache_size):
        return {
            "timed_requests": 1,
            "context_count": 1,
            "context_queue_sum": times.first_scheduled_time - times.arrival_time,
            "context_prefill_sum": times.first_token_time - times.first_scheduled_time,
        }
    return {
        "timed_requests": 1,
        "transfer_time_count": 1,
        "transfer_time_sum": end - start,
        "transfer_bytes": times.kv_cache_size,
        "generation_queue_sum": start - times.arrival_time,
        "generation_decode_sum": (times.server_first_token_time or times.first_scheduled_time) - end,
    }
