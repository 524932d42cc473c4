"""Delivering one reply, in any API's spelling, faithfully or with a fault."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import cast

from msgspec.json import encode

from tokenrig.sim.api import Ask, Usage, Writer
from tokenrig.sim.connection import LAST_CHUNK, ApiError, Connection, chunk
from tokenrig.sim.engine import Engine
from tokenrig.sim.handoff import Params
from tokenrig.sim.kvcache import block_keys
from tokenrig.sim.metrics import Metrics
from tokenrig.sim.scheduler import Job
from tokenrig.sim.settings import Fault, SimSettings

_PING_INTERVAL_S = 0.25
_MIDWAY_FAULTS = ("reset", "truncate", "error_event", "bad_json", "stall")
_ENGINE_DIED = ApiError(500, "Simulated fault: the engine died.")


class Reply:
    def __init__(
        self,
        connection: Connection,
        ask: Ask,
        words: Iterator[str],
        fault: Fault | None,
        engine: Engine,
        metrics: Metrics,
        settings: SimSettings,
        offer: Callable[[], Params | None] | None = None,
    ) -> None:
        self._offer = offer
        self._connection = connection
        self._ask = ask
        self._words = words
        self._events = cast(Writer, ask.writer)  # used only for a stream
        self._fault = fault
        self._engine = engine
        self._metrics = metrics
        self._settings = settings
        self._write: Callable[[bytes], None] = connection.write
        self._finish: Callable[[], None] = connection.finish
        self._unsent = [ask.prompt_text] if (ask.echo or fault == "echo_prompt") and not ask.as_json else []
        self._held: list[bytes] = []
        self._delayed: deque[Callable[[], None]] = deque()
        self._ping_timer: asyncio.TimerHandle | None = None

    def start(self, max_tokens: int, arrived: float, received_at: float = 0.0, stops: bool = False) -> None:
        self._stops = stops or self._fault in ("short", "empty") or self._ask.as_json or self._ask.pooled
        half = max(1, max_tokens // 2)
        length = 1 if self._fault == "empty" else half if self._fault == "short" else max_tokens
        self._fault_at = half if self._fault in _MIDWAY_FAULTS else 0
        ask, words = self._ask, list(islice(self._words, length))
        if ask.as_json:
            words[0] = '{"text":"' + words[0].lstrip()
            words[-1] += '"}'
        self._words = iter(words)
        keys = []
        if self._settings.prefix_cache and not ask.pooled:
            keys = block_keys([*ask.tokens, *map(str.lstrip, words)], ask.model or self._settings.model)
        self._job = Job(len(ask.tokens), length, keys, ask.pooled, received_at)
        self._connection.on_lost = self._abandon
        if self._ask.stream:
            self._write(self._connection.head(200, None, "text/event-stream; charset=utf-8"))
            if self._fault == "buffer":
                self._write, self._finish = self._held.append, self._flush
            for event in self._events.opening():
                self._write(chunk(event))
        if self._fault != "hang":
            self._engine.submit(self._job, arrived, self._stream_token if self._ask.stream else self._collect_token)
        elif self._ask.stream:
            self._ping()

    def _stream_token(self) -> None:
        count = self._job.generated
        last, faulty = count == self._job.max_tokens, count == self._fault_at
        self._unsent.append(next(self._words))
        if faulty or (not last and (count - 1) % self._settings.tokens_per_event == 0):
            self._write(chunk(self._events.delta("".join(self._unsent))))
            self._unsent.clear()
        if faulty and not self._survives_fault():
            self._abandon()
        elif last:
            for event in self._events.closing(*self._outcome()):
                self._write(chunk(event))
            self._end_stream()

    def _survives_fault(self) -> bool:
        """Inflict a mid-stream fault, and say whether the stream goes on."""
        match self._fault:
            case "reset":
                self._connection.reset()
            case "truncate":
                self._connection.close()
            case "error_event":
                self._write(chunk(self._events.error(_ENGINE_DIED)))
                self._end_stream()
            case "bad_json":
                self._write(chunk(b'data: {"choices":[{"ind\n\n'))
            case "stall":
                self._stall()
        return self._fault in ("bad_json", "stall")

    def _end_stream(self) -> None:
        marker = b"" if self._fault == "no_done" else self._events.end_marker()
        self._write(chunk(marker) + LAST_CHUNK if marker else LAST_CHUNK)
        self._finish()

    def _collect_token(self) -> None:
        self._unsent.append(next(self._words))
        if self._job.generated < self._job.max_tokens:
            return
        body = self._ask.writer.whole(*self._outcome())
        try:
            if self._offer and (params := self._offer()):
                body = b'%b,"kv_transfer_params":%b}' % (body[:-1], encode(params))
        except ApiError as error:
            self._connection.respond(error.status, error.body)
            return
        match self._fault:
            case "reset":
                self._connection.reset()
                return
            case "truncate":
                self._write(self._connection.head(200, len(body)) + body[: len(body) // 2])
                self._connection.close()
                return
            case "error_event":
                body = _ENGINE_DIED.body
            case "bad_json":
                body = body[: len(body) // 2]
            case "stall":
                self._stall()
        self._write(self._connection.head(200, len(body)) + body)
        self._finish()

    def _outcome(self) -> tuple[str, str, Usage | None]:
        job, empty = self._job, self._fault == "empty"
        reason = "stop" if self._stops else "length"
        self._metrics.finished[reason] += 1
        usage = Usage(job.prompt_tokens, job.cached_tokens, 0 if empty else job.generated)
        return "" if empty else "".join(self._unsent), reason, None if self._fault == "no_usage" else usage

    def _stall(self) -> None:
        """Shift all that follows, so that the stream has one long gap and no burst after it."""
        self._write = lambda data: self._delay(partial(self._connection.write, data))
        self._finish = lambda: self._delay(self._connection.finish)

    def _delay(self, action: Callable[[], None]) -> None:
        # Timers that tie may fire in any order; the queue keeps the bytes in theirs.
        self._delayed.append(action)
        asyncio.get_running_loop().call_later(self._settings.stall_ms / 1000, self._run_delayed)

    def _run_delayed(self) -> None:
        if self._delayed:
            self._delayed.popleft()()

    def _flush(self) -> None:
        self._connection.write(b"".join(self._held))
        self._connection.finish()

    def _ping(self) -> None:
        self._write(chunk(b": ping\n\n"))
        self._ping_timer = asyncio.get_running_loop().call_later(_PING_INTERVAL_S, self._ping)

    def _abandon(self) -> None:
        self._engine.drop(self._job)
        self._delayed.clear()
        if self._ping_timer:
            self._ping_timer.cancel()
