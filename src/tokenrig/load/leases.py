"""Pacing across machines. Workers look only at their machine's ledger, which the node's agent keeps stocked."""

import heapq
from collections.abc import Iterator

from tokenrig.load.ledger import Ledger
from tokenrig.load.pacing import DEADLINE_GRACE_NS, NEVER, ClosedLoop, OpenLoop, Pacer, Ticket
from tokenrig.workload.conversation import Source
from tokenrig.workload.schedule import Schedule

RING = 1 << 18
# Counts, and then three rings: leased conversations, the times of all releases known here, and of this machine's.
_TAKEN, _GIVEN, _LAST, _KNOWN, _OWN, _NUMBERS = range(6)
_KNOWN_TIMES, _OWN_TIMES = _NUMBERS + RING, _NUMBERS + 2 * RING
LEASE_CELLS = _NUMBERS + 3 * RING
_LOOK_AGAIN_NS = 500_000


def make_leased_pacer(schedule: Schedule, source: Source, worker: int, workers: int, ledger: Ledger) -> Pacer:
    if not (schedule.rate or schedule.speedup):
        return LeasedClosedLoop(schedule, worker, workers, ledger)
    loop = schedule, schedule.due_times(source), worker, workers
    return LeasedCappedLoop(*loop, ledger) if schedule.concurrency else OpenLoop(*loop)


def _append(cells: memoryview, count: int, ring: int, value: int) -> None:
    cells[ring + cells[count] % RING] = value
    cells[count] += 1


class LeasedClosedLoop(ClosedLoop):
    """Takes numbers that were leased to this machine ahead of need. A wait for more shows as send lag."""

    def take(self, now: int) -> Ticket | None:
        if now < self._deadline:
            with self._ledger as ledger:
                cells = ledger.cells
                if cells[_TAKEN] < cells[_GIVEN]:
                    index, due = cells[_NUMBERS + cells[_TAKEN] % RING], heapq.heappop(self._free)
                    cells[_TAKEN] += 1
                    self.wake_ns = self._free[0] if self._free else NEVER
                    return Ticket(index, due, due)
                if not cells[_LAST]:
                    self.wake_ns = now + _LOOK_AGAIN_NS
                    return None
        self.exhausted, self.wake_ns = True, NEVER
        return None


class LeasedCappedLoop(OpenLoop):
    """One queue with no keeper: conversation `i` has a slot once more than `i - cap` have ended anywhere.

    News of other machines' releases can only come late, so the cap is never passed, and the delay is send lag.
    """

    def __init__(self, schedule: Schedule, times: Iterator[int], worker: int, workers: int, ledger: Ledger) -> None:
        super().__init__(schedule, times, worker, workers)
        self._ledger, self._cap, self._deadline = ledger, schedule.concurrency or 1, schedule.duration_ns or NEVER
        self._due = self.wake_ns
        self.spares = min(self.spares, self._cap)

    def take(self, now: int) -> Ticket | None:
        awaited = self._index - self._cap
        with self._ledger as ledger:
            later = ledger.cells[_KNOWN] - awaited
            freed = ledger.cells[_KNOWN_TIMES + awaited % RING] if awaited >= 0 and 0 < later <= RING else 0
        full, free = later <= 0, max(self._due, freed)
        if max(now if full else free, now - DEADLINE_GRACE_NS) >= self._deadline:
            self.exhausted, self.wake_ns = True, NEVER
        elif full or free > now:
            self.wake_ns = now + _LOOK_AGAIN_NS if full else free
        elif ticket := super().take(now):
            due, self._due = self._due, self.wake_ns
            return Ticket(ticket.conversation, due, free)
        return None

    def release(self, at: int) -> None:
        with self._ledger as ledger:
            _append(ledger.cells, _KNOWN, _KNOWN_TIMES, at)
            _append(ledger.cells, _OWN, _OWN_TIMES, at)
        if not self.exhausted:
            self.wake_ns = min(self.wake_ns, max(at, self._due))


class Stock:
    """The agent's side of a machine's ledger, for one stage."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._told = ledger, 0
        with ledger:
            for count in range(_NUMBERS):
                ledger.cells[count] = 0

    def add(self, numbers: list[range], last: bool, releases: list[int]) -> None:
        with self._ledger as ledger:
            for block in numbers:
                for number in block:
                    _append(ledger.cells, _GIVEN, _NUMBERS, number)
            ledger.cells[_LAST] |= last
            for at in releases:
                _append(ledger.cells, _KNOWN, _KNOWN_TIMES, at)

    def news(self) -> tuple[int, list[int]]:
        """How many numbers were taken in all, and this machine's releases since the last call."""
        with self._ledger as ledger:
            cells = ledger.cells
            fresh, self._told = range(self._told, cells[_OWN]), cells[_OWN]
            return cells[_TAKEN], [cells[_OWN_TIMES + count % RING] for count in fresh]
