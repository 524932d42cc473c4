"""Our records, as inference-perf would have measured them. Times are in seconds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenrig.compat.inference_perf.config import Config
from tokenrig.compat.inference_perf.reports.failures import Error, error_of
from tokenrig.compat.inference_perf.reports.media import Media, media_in
from tokenrig.record.model import RequestRecord
from tokenrig.record.reader import StoredRun
from tokenrig.workload.tokenizer import Tokenizer

Json = dict[str, Any]
Floats = NDArray[np.float64]

# The names of the five latencies in a report, and in goodput's constraints.
LATENCIES = {
    "request_latency": "request_latency",
    "normalized_time_per_output_token": "ntpot",
    "time_per_output_token": "tpot",
    "time_to_first_token": "ttft",
    "inter_token_latency": "itl",
}


@dataclass(frozen=True, slots=True)
class Request:
    """One that succeeded or failed, without its text."""

    stage: int
    session: str | None
    adapter: str | None
    start: float
    end: float
    delay: float
    error: Error | None
    size: int
    input_tokens: int
    input_from_server: bool
    cached_tokens: int | None
    client_tokens: int
    server_tokens: int | None
    tokens: int  # whichever of those two the config divides by
    token_times: Floats
    media: Media

    def latency(self, name: str) -> float | None:
        """By its name in goodput's constraints."""
        times = self.token_times
        if name == "request_latency":
            return self.end - self.start
        if name == "ntpot":
            return (self.end - self.start) / self.tokens if self.tokens else 0.0
        if len(times) < 2:
            return None
        if name == "ttft":
            return float(times[0] - self.start)
        gaps = (self.tokens if name == "tpot" else len(times)) - 1
        return float(times[-1] - times[0]) / gaps if gaps > 0 else None


def records_of(stored: StoredRun, stage: int) -> Iterator[RequestRecord]:
    for batch in stored.batches(stage):
        yield from (RequestRecord(**row) for row in batch.to_pylist())


def replays_sessions(config: Config) -> bool:
    return config.load.type == "trace_session_replay"


def session_id(stage: int, record: RequestRecord) -> str:
    return f"stage{stage}_session{record.conversation}"


def answer_times(record: RequestRecord) -> Floats:
    """The events from the first that is not reasoning."""
    events = np.array(record.event_ns, dtype=np.int64)
    return events[:0] / 1e9 if record.first_answer_ns is None else events[events >= record.first_answer_ns] / 1e9


def measured(config: Config, model: str, stage: int, record: RequestRecord, tokenizer: Tokenizer | None) -> Request:
    succeeded = record.status == "succeeded"
    counted = (record.output_tokens or 0) if succeeded else 0
    client = tokenizer.count(record.reply_text) if succeeded and tokenizer and record.reply_text else counted
    server = counted if succeeded and record.output_source == "server" else None
    by_server = config.report.request_lifecycle.use_server_output_tokens
    start = record.start_ns or 0
    adapters = (adapter.name for adapter in config.load.lora_traffic_split or ())
    return Request(
        stage=stage,
        session=session_id(stage, record) if replays_sessions(config) else None,
        adapter=next((name for name in adapters if name == (record.model or model)), None),
        start=start / 1e9,
        end=(record.end_ns or start) / 1e9,
        delay=((record.send_lag_ns or 0) if record.due_ns is None else start - record.due_ns) / 1e9,
        error=None if succeeded else error_of(record),
        size=record.request_bytes or 0,
        input_tokens=record.input_tokens or 0,
        input_from_server=record.input_source == "server",
        cached_tokens=record.cached_tokens,
        client_tokens=client,
        server_tokens=server,
        tokens=server if by_server and server is not None else client,
        token_times=_token_times(record, client),
        media=media_in(record.request_body or ""),
    )


def _token_times(record: RequestRecord, tokens: int) -> Floats:
    """An event's time once for each of its tokens. Events' own text is not kept, so tokens are spread evenly."""
    events = answer_times(record)
    if not record.reply_text:  # then the count is the server's, which includes reasoning
        tokens = (tokens - (record.hidden_tokens or 0)) * len(events) // max(len(record.event_ns), 1)
    # A broken server may claim any count, which must not exhaust the memory.
    tokens = min(tokens, len(events) * 256 + len(record.reply_text or "") * 4)
    return events[np.arange(tokens) * len(events) // tokens] if tokens > len(events) > 0 else events
