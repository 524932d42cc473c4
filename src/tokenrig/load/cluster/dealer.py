"""A closed loop's one counter, leased to the nodes a little ahead of their need."""

import math

from tokenrig.load.leases import RING
from tokenrig.workload.schedule import Schedule

# A node's stock is a number for each of its slots, a few more, and this long at its pace so far.
_AHEAD_S = 0.25
_SPARE = 8


class Dealer:
    def __init__(self, schedule: Schedule, shares: list[range]) -> None:
        total = min(schedule.concurrency or 1, schedule.conversations)
        workers = sum(map(len, shares))
        self._slots = [sum(len(range(worker, total, workers)) for worker in share) for share in shares]
        self._total_slots, self._count, self._next = total, schedule.conversations, 0
        self._given, self._taken = [0] * len(shares), [0] * len(shares)
        self._began_s: float | None = None

    @property
    def is_empty(self) -> bool:
        return self._next >= self._count

    def opening(self) -> list[list[range]]:
        """Every slot gets its first conversation before any node gets a stock."""
        firsts = [self._give(node, min(slots, RING)) for node, slots in enumerate(self._slots)]
        left = self._count - self._next
        return [
            [first, self._give(node, min(self._wanted(node, 0, left), RING - len(first)))]
            for node, first in enumerate(firsts)
        ]

    def refill(self, node: int, taken: int, now_s: float) -> range:
        if taken == self._taken[node]:
            return range(0)
        self._taken[node] = taken
        self._began_s = self._began_s or now_s
        pace = taken / max(now_s - self._began_s, _AHEAD_S)
        wanted = self._wanted(node, pace, self._count - sum(self._taken))
        return self._give(node, wanted - (self._given[node] - taken))

    def _wanted(self, node: int, pace: float, left: int) -> int:
        """Never more than its share of what is left, so that the nodes run out together."""
        slots = self._slots[node]
        return min(slots + _SPARE + math.ceil(pace * _AHEAD_S), -(-left * slots // self._total_slots), RING)

    def _give(self, node: int, count: int) -> range:
        numbers = range(self._next, min(self._next + max(count, 0), self._count))
        self._next += len(numbers)
        self._given[node] += len(numbers)
        return numbers
