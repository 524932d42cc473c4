"""How many workers a load gets, and whether they may open enough connections for it."""

import math
from collections.abc import Sequence

from tokenrig.errors import TokenrigError
from tokenrig.load.balance import share_of
from tokenrig.load.machine import file_limit
from tokenrig.plan.load import Stage

# Small enough that a worker is lightly loaded even when each stream is very fast.
_STREAMS_PER_WORKER = 64
_RATE_PER_WORKER = 10
_REPLAY_RATE = 40  # a guess, since the workers start before the trace is read
_MOST_BY_DEFAULT = 16
_OWN_FILES = 32


def default_workers(stages: Sequence[Stage], cpus: int, machines: int = 1) -> int:
    """As many as the load can use, and the same on each machine, where one CPU is left for coordinating."""
    wanted = max(
        stage.concurrency / _STREAMS_PER_WORKER
        if stage.concurrency
        else (stage.rate or _REPLAY_RATE) / _RATE_PER_WORKER
        for stage in stages
    )
    return machines * max(1, min(math.ceil(wanted / machines), cpus - 1, _MOST_BY_DEFAULT))


def check_file_limit(stages: Sequence[Stage], workers: int, targets: int = 1, limit: int | None = None) -> None:
    limit = limit or file_limit()
    streams = max(min(stage.concurrency or 1, stage.requests or math.inf) for stage in stages)
    needed = targets * share_of(math.ceil(streams / workers), targets) + _OWN_FILES
    if needed > limit:
        raise TokenrigError(
            f"a concurrency of {streams:,} needs {needed:,} open files in each worker, but the hard limit is "
            f"{limit:,}; raise it (ulimit -Hn), add --workers, or lower --concurrency"
        )
