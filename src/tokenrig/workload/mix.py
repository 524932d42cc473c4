"""Sharing conversations among several sources or models, in exact proportions."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from tokenrig.plan.distribution import MIN_WEIGHT, Distribution
from tokenrig.workload.conversation import Conversation, Longest, Source
from tokenrig.workload.draws import draw, uniforms

# Multiples of these irrational numbers spread evenly over 0 to 1, and line up with no other cycle.
_CONVERSATION_STEP = (5**0.5 - 1) / 2
_CALL_STEP = 2**0.5 - 1


class Rota:
    """Deals numbers out by weight, as evenly as it can, without keeping count."""

    def __init__(self, weights: Iterable[float]) -> None:
        self._ends = list(accumulate((round(weight / MIN_WEIGHT) for weight in weights), initial=0))

    def deal(self, index: int) -> tuple[int, int]:
        """Who gets this number, and how many they got before it."""
        low, high = 0, len(self._ends) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._to_first_half(low, middle, high, index)
            if self._to_first_half(low, middle, high, index + 1) > before:
                high, index = middle, before
            else:
                low, index = middle, index - before
        return low, index

    def dealt(self, who: int, count: int) -> int:
        """How many of the first `count` numbers go to this one."""
        low, high = 0, len(self._ends) - 1
        while high - low > 1:
            middle = (low + high) // 2
            first = self._to_first_half(low, middle, high, count)
            low, high, count = (low, middle, first) if who < middle else (middle, high, count - first)
        return count

    def _to_first_half(self, low: int, middle: int, high: int, count: int) -> int:
        total = self._ends[high] - self._ends[low]
        return (count * (self._ends[middle] - self._ends[low]) + total // 2) // total


class Mixed(Source):
    def __init__(self, members: dict[str, Source], rota: Rota) -> None:
        self._members, self._rota = list(members.items()), rota
        self.most_calls = max(source.most_calls for source in members.values())
        self.cold = all(source.cold for source in members.values())
        # It counts as used up when its first member is.
        sizes = [(who, source.size) for who, source in enumerate(members.values()) if source.size]
        self.size = min((self._first_repeat(who, size) for who, size in sizes), default=None)
        longest = [
            Longest(source.longest.tokens, source.longest.where or f"{name} in the mix")
            for name, source in self._members
            if source.longest
        ]
        self.longest = max(longest, default=None)

    def conversation(self, stage: int, index: int) -> Conversation:
        who, number = self._rota.deal(index)
        name, source = self._members[who]
        calls = source.conversation(stage, number)
        for call in calls:
            call.workload = name
        return calls

    def _first_repeat(self, who: int, size: int) -> int:
        return bisect(range(2**62), size, key=lambda index: self._rota.dealt(who, index + 1))


@dataclass
class Adjusted(Source):
    """Any source, with its models, response format and planned cancellations."""

    source: Source
    seed: int
    scope: str
    models: dict[str, float] | None
    response_format: dict[str, Any] | None
    cancel_share: float
    cancel_after: Distribution

    def __post_init__(self) -> None:
        source = self.source
        self.most_calls, self.size, self.longest = source.most_calls, source.size, source.longest
        self.timed, self.cold = source.timed, source.cold
        self._names = list(self.models or ())
        self._rota = Rota((self.models or {}).values())
        self._cancel_start = uniforms(self.seed, f"{self.scope}cancel", 0)[0]

    def conversation(self, stage: int, index: int) -> Conversation:
        calls = self.source.conversation(stage, index)
        model = self._names[self._rota.deal(index)[0]] if self._names else None
        for number, call in enumerate(calls):
            call.model = model or call.model
            if self.response_format:
                call.body = (call.body or {}) | {"response_format": self.response_format}
            if (self._cancel_start + index * _CONVERSATION_STEP + number * _CALL_STEP) % 1 < self.cancel_share:
                call.cancel_after_s = draw(self.cancel_after, self.seed, f"{self.scope}cancel{number}", index)
        return calls

    def times(self) -> Iterator[float]:
        return self.source.times()
