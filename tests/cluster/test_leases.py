"""Pacing across machines, with the network played by the test, so that it can be late in every way."""

import contextlib
import tempfile
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.load.cluster.dealer import Dealer
from tokenrig.load.leases import LEASE_CELLS, Stock, make_leased_pacer
from tokenrig.load.ledger import Ledger
from tokenrig.workload.schedule import Schedule


def ledger(file):
    file.truncate(8 * LEASE_CELLS)
    return Ledger(file.fileno(), shared=False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 4), st.integers(0, 5), st.integers(1, 12), st.integers(1, 80), st.booleans(), st.integers())
def test_every_conversation_goes_once_and_the_limit_holds(nodes, extra_workers, limit, count, is_capped, seed):
    workers, rng = nodes + extra_workers, Random(seed)
    schedule = Schedule(0, count, None, count, limit, 1000.0 if is_capped else None, None, None, 0, None, False, 0)
    with contextlib.ExitStack() as stack:
        ledgers = [ledger(stack.enter_context(tempfile.TemporaryFile())) for _ in range(nodes)]
        stocks = [Stock(each) for each in ledgers]
        pacers = [make_leased_pacer(schedule, None, n, workers, ledgers[n % nodes]) for n in range(workers)]
        dealer = Dealer(schedule, [range(node, workers, nodes) for node in range(nodes)])
        for stock, numbers in zip(stocks, dealer.opening(), strict=True):
            stock.add(numbers, dealer.is_empty, [])
        sent, in_flight = [], []
        for now in range(0, 10**10, 100_000):
            pacer, node = rng.choice(pacers), rng.randrange(nodes)
            if pacer.wake_ns <= now and (ticket := pacer.take(now)):
                assert ticket.due_ns <= ticket.free_ns <= now
                sent.append(ticket.conversation)
                in_flight.append(pacer)
                assert len(in_flight) <= limit
            if in_flight and rng.random() < 0.1:
                in_flight.pop(rng.randrange(len(in_flight))).release(now)
            if rng.random() < 0.05:
                taken, releases = stocks[node].news()
                stocks[node].add([dealer.refill(node, taken, now / 1e9)], False, [])
                for other, stock in enumerate(stocks):
                    stock.add([], dealer.is_empty, releases if other != node else [])
            if all(each.exhausted for each in pacers):
                break
        assert all(each.exhausted for each in pacers)
        assert sorted(sent) == list(range(count))
