"""Which conversations a stage sends, and when each is due."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from random import Random

from tokenrig.plan.load import Stage
from tokenrig.workload.conversation import Conversation, Source

_ENDLESS = 2**62


@dataclass(frozen=True)
class Schedule:
    """A stage as plain numbers, with times in nanoseconds from its start."""

    stage: int
    conversations: int
    last_calls: int | None  # of the last conversation, if `requests` ends within it
    planned: int | None
    concurrency: int | None
    rate: float | None
    speedup: float | None
    shape: float | None  # of the gamma distribution of gaps; None for even ones
    ramp_ns: int
    duration_ns: int | None
    cancel_at_deadline: bool
    seed: int

    def conversation(self, source: Source, index: int) -> Conversation:
        calls = source.conversation(self.stage, index)
        return calls[: self.last_calls] if index == self.conversations - 1 else calls

    def due_times(self, source: Source) -> Iterator[int]:
        """When each conversation of an open loop is due. A rate climbs linearly through the ramp."""
        if self.speedup:
            yield from (round(at * 1e9 / self.speedup) for at in islice(source.times(), self.conversations))
            return
        assert self.rate
        ramp_s = self.ramp_ns / 1e9
        during_ramp = self.rate * ramp_s / 2
        for position in _positions(self.conversations, self.shape, Random(self.seed)):
            if position < during_ramp:
                yield round(1e9 * math.sqrt(2 * position * ramp_s / self.rate))
            else:
                yield round(1e9 * (ramp_s + (position - during_ramp) / self.rate))


def make_schedule(index: int, stage: Stage, source: Source, seed: int) -> Schedule:
    conversations = _ENDLESS
    if stage.rate and stage.duration:
        conversations = max(1, math.floor(stage.rate * (stage.duration - stage.ramp / 2) + 1e-9))
    elif stage.speedup:
        until = (stage.duration or math.inf) * stage.speedup
        conversations = sum(1 for _ in takewhile(lambda at: at < until, source.times()))
    conversations = min(conversations, stage.conversations or _ENDLESS)
    planned = last_calls = None
    if stage.requests or conversations < _ENDLESS:
        conversations, last_calls, planned = _fit(source, index, conversations, stage.requests or _ENDLESS)
    return Schedule(
        stage=index,
        conversations=conversations,
        last_calls=last_calls,
        planned=planned,
        concurrency=stage.concurrency,
        rate=stage.rate,
        speedup=stage.speedup,
        shape=1.0 if stage.arrival == "poisson" else stage.burstiness,
        ramp_ns=round(stage.ramp * 1e9),
        duration_ns=round(stage.duration * 1e9) if stage.duration else None,
        cancel_at_deadline=stage.at_deadline == "cancel",
        seed=seed,
    )


def _fit(source: Source, stage: int, conversations: int, calls: int) -> tuple[int, int | None, int]:
    """Within both limits: how many conversations, the calls of the last if it is cut, and all calls."""
    if source.most_calls == 1:
        return min(conversations, calls), None, min(conversations, calls)
    total = 0
    for index in range(conversations):
        size = len(source.conversation(stage, index))
        if total + size >= calls:
            return index + 1, calls - total if total + size > calls else None, calls
        total += size
    return conversations, None, total


def _positions(count: int, shape: float | None, rng: Random) -> Iterator[float]:
    """`count` points in [0, count) with gamma gaps that add up exactly, so a short stage still has its stated rate."""
    if shape is None:
        yield from range(count)
        return
    position = 0.0
    for later in range(count - 1, -1, -1):
        yield position
        if later:
            # One gamma gap's share of itself and `later` others is beta-distributed.
            share = 1 - rng.random() ** (1 / later) if shape == 1 else rng.betavariate(shape, shape * later)
            position += (count - position) * share
