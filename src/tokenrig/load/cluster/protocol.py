"""What the coordinator, the bridge and the nodes tell each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenrig.workload.schedule import Schedule

LOST_AFTER_S = 8.0
CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Machine:
    address: str
    cpus: int
    file_limit: int
    description: dict[str, Any]


@dataclass(frozen=True)
class Hire:
    """Start the workers. The bridge answers with True, and takes one socket for each."""

    shares: list[range]  # the workers' numbers, for each of the first machines


@dataclass(frozen=True)
class Brief:
    """Copy a job and its files to the nodes. The bridge answers with whether each has kernel stamps."""

    job: bytes = field(repr=False)
    files: dict[str, Path]  # by the name that each gets on a node


@dataclass(frozen=True)
class Begin:
    """Deal the first leases and measure the clocks. The bridge answers with a NodeClock, or None, for each node."""

    schedule: Schedule


@dataclass(frozen=True)
class Refusal:
    message: str


@dataclass(frozen=True)
class Gone:
    """Sent just before the bridge closes that worker's socket."""

    worker: int
    how: str


@dataclass
class Down:
    """To a node."""

    data: dict[int, bytearray] = field(default_factory=dict)  # for its workers' channels
    numbers: list[range] = field(default_factory=list)  # conversations that are now its own
    last: bool = False  # no more will follow
    releases: list[int] = field(default_factory=list)  # when other nodes freed slots under a cap


@dataclass(frozen=True)
class Up:
    """From a node."""

    stage: int | None  # that the leases below belong to
    data: dict[int, bytes]
    deaths: list[Gone]
    taken: int
    releases: list[int]
