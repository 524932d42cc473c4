"""Handing out ports and GPUs. Nothing is given twice unless the plan says so."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenrig.deploy.cards import card_for
from tokenrig.deploy.machine import Machine
from tokenrig.errors import TokenrigError
from tokenrig.plan.deployment import Deployment

HERE = "this machine"


class Ports:
    def __init__(self, machine: Machine, reserved: int | None) -> None:
        self._machine, self._reserved = machine, reserved

    def take(self, count: int = 1) -> int:
        """The first of `count` consecutive ports."""
        first = self._machine.free_ports(count)
        return self.take(count) if self._reserved in range(first, first + count) else first


@dataclass(frozen=True)
class Need:
    name: str
    place: str  # HERE, or another host
    count: int
    scheduled: bool
    pinned: tuple[str, ...] | None  # by the plan's own CUDA_VISIBLE_DEVICES


@dataclass
class Assignment:
    gpus: dict[str, tuple[str, ...]] = field(default_factory=dict)
    total: int = 0
    notes: list[str] = field(default_factory=list)


def assign_gpus(needs: Sequence[Need], deployment: Deployment, machine: Machine) -> Assignment:
    assignment = Assignment()
    places: dict[str, list[Need]] = defaultdict(list)
    scheduled = []
    for need in needs:
        if need.scheduled and need.count and need.pinned is None and not deployment.devices:
            scheduled.append(need)
        elif need.count or need.pinned:
            places[need.place].append(need)
    if scheduled:
        assignment.total += sum(need.count for need in scheduled)
        assignment.notes.append(f"The scheduler assigns the GPUs; the wrapper must ask for them: {_sum(scheduled)}.")
    for place, together in places.items():
        _assign_on(place, together, deployment, machine, assignment)
    return assignment


def _assign_on(place: str, needs: list[Need], deployment: Deployment, machine: Machine, result: Assignment) -> None:
    given = {need.name: need.pinned for need in needs if need.pinned is not None}
    waiting = [need for need in needs if need.pinned is None]
    if waiting and place != HERE and not deployment.devices:
        if len(needs) > 1 and not deployment.share_gpus:
            raise TokenrigError(
                f"deployment: {_names(needs)} would all take the first GPUs of {place}; "
                "list that host's GPUs in devices, or set share_gpus: true"
            )
        result.total += max(need.count for need in waiting)
        result.notes.append(f"The engine chooses the GPUs of {_names(waiting)} on {place}; set devices to choose them.")
        return
    cards = machine.cards() if place == HERE else ()

    def identity(gpu: str) -> str:
        """The same for a GPU's index and its UUID."""
        return card.index if (card := card_for(gpu, cards)) else gpu

    if waiting:
        pool = tuple({identity(gpu): gpu for gpu in deployment.devices or machine.gpus()}.values())
        pinned = {identity(gpu) for gpus in given.values() for gpu in gpus}
        if not pool and machine.dry_run:
            pool = tuple(map(str, range(len(pinned) + sum(need.count for need in waiting))))
            result.notes.append(f"No GPU was found here, so this dry run assumes {len(pool)}.")
        free = [gpu for gpu in pool if identity(gpu) not in pinned]
        if len(free) < sum(need.count for need in waiting):
            if not deployment.share_gpus or len(pool) < max(need.count for need in waiting):
                raise TokenrigError(_too_few(place, waiting, free, len(pool)))
            free += [gpu for gpu in pool if identity(gpu) in pinned]
        start = 0
        for need in waiting:
            given[need.name] = tuple(free[(start + step) % len(free)] for step in range(need.count))
            start += need.count
    users: dict[str, list[str]] = defaultdict(list)
    for name, gpus in given.items():
        for gpu in gpus:
            users[identity(gpu)].append(name)
    for gpu, names in users.items():
        if len(names) > 1:
            shared = f"GPU {gpu} of {place} is shared by {', '.join(names)}"
            if not deployment.share_gpus:
                raise TokenrigError(f"deployment: {shared}; use devices, not CUDA_VISIBLE_DEVICES, or set share_gpus")
            result.notes.append(f"{shared}, which slows them.")
    result.gpus |= given
    result.total += len(users)


def _too_few(place: str, needs: list[Need], free: list[str], in_all: int) -> str:
    if not in_all:
        fix = "name them in devices, or set gpus: 0 for an engine that needs none"
    elif in_all < max(need.count for need in needs):
        fix = "lower the parallel sizes, or use a larger host"
    else:
        fix = "use fewer workers or more hosts, or set share_gpus: true"
    return f"deployment: too few GPUs: {_sum(needs)}, but {place} has {len(free)} to give; {fix}"


def _sum(needs: Sequence[Need]) -> str:
    groups: dict[tuple[str, int], int] = defaultdict(int)
    for need in needs:
        groups[need.name.partition("-")[0], need.count] += 1
    terms = " + ".join(f"{workers} {role} x {count}" for (role, count), workers in groups.items())
    return f"{terms} = {sum(need.count for need in needs)}"


def _names(needs: Sequence[Need]) -> str:
    return ", ".join(need.name for need in needs)
