"""The process that joins Ray for the coordinator. It lives until its input closes.

Ray takes over signals, and ends a process whose cluster has gone. Kept apart, it cannot take the records with it.
"""

import asyncio
import os
import socket
import sys
import textwrap
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tokenrig.errors import TokenrigError
from tokenrig.load.channel import Channel
from tokenrig.load.cluster.agent import Agent
from tokenrig.load.cluster.dealer import Dealer
from tokenrig.load.cluster.link import START_PATIENCE_S, Link, NodeError, answer
from tokenrig.load.cluster.protocol import Begin, Brief, Down, Hire, Machine, Refusal, Up
from tokenrig.record.model import NodeClock
from tokenrig.version import __version__

# Ray starts actors at nice 15. Workers would inherit that, and lose their cores to anything else that runs.
_NORMAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


def _installed_version() -> Callable[[], str | None]:
    # Ray sends a nested function whole, so this one also runs where tokenrig is missing.
    def version() -> str | None:
        try:
            import tokenrig.version
        except ImportError:
            return None
        return tokenrig.version.__version__

    return version


class Bridge:
    def __init__(self, control: Channel, sockets: socket.socket) -> None:
        self._control, self._sockets = control, sockets
        self._links: list[Link] = []
        self._shares: list[range] = []
        self._stage: int | None = None
        self._dealer: Dealer | None = None
        self._told_last = False

    async def serve(self) -> None:
        self._tell(await self._meet_nodes())
        while True:
            match await self._next_message():
                case Hire(shares):
                    self._tell(await self._hire(shares))
                case Brief() as brief:
                    self._tell(await asyncio.gather(*(self._brief(link, brief) for link in self._links)))
                case Begin() as begin:
                    self._tell(await self._begin(begin))

    def _tell(self, message: object) -> None:
        self._control.send(message)
        self._control.drain()

    async def _next_message(self) -> object:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._control.sock, readable.set)
        while (message := self._control.receive()) is None:
            await readable.wait()
            readable.clear()
        loop.remove_reader(self._control.sock)
        return message

    async def _meet_nodes(self) -> list[Machine]:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        if not nodes:
            raise TokenrigError("--ray: no node of the cluster has a CPU; start its worker nodes first")
        met = await asyncio.gather(*map(self._meet, sorted(nodes, key=lambda node: node["NodeManagerAddress"])))
        self._links = [link for link, _ in met]
        return [machine for _, machine in met]

    async def _meet(self, node: dict[str, Any]) -> tuple[Link, Machine]:
        address = node["NodeManagerAddress"]
        there = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}
        asking = ray.remote(_installed_version()).options(max_retries=0, **there).remote()
        if (version := await answer(address, asking, START_PATIENCE_S)) != __version__:
            has = f"it has tokenrig {version}" if version else "it has no tokenrig"
            raise NodeError(address, f"{has}; install tokenrig {__version__} in the Python that runs Ray there")
        agent = ray.remote(Agent).options(max_restarts=0, max_task_retries=0, **there).remote()
        link = Link(address, agent, node["NodeID"] != ray.get_runtime_context().get_node_id(), self._tell)
        description, files = await link.call("describe", seconds=START_PATIENCE_S)
        return link, Machine(address, min(description["cpus"], int(node["Resources"]["CPU"])), files, description)

    async def _hire(self, shares: list[range]) -> bool:
        self._shares, self._links = shares, self._links[: len(shares)]
        pairs = list(zip(self._links, shares, strict=True))
        for link, share in pairs:
            for number in share:
                theirs = socket.socket(fileno=socket.recv_fds(self._sockets, 1, 1)[1][0])
                link.attach(number, *await asyncio.open_connection(sock=theirs))
        await asyncio.gather(*(link.call("hire", share, seconds=START_PATIENCE_S) for link, share in pairs))
        return True

    async def _brief(self, link: Link, brief: Brief) -> bool:
        for name, path in brief.files.items():
            await link.copy(name, path)
        has_stamps: bool = await link.call("brief", brief.job, link.is_remote, seconds=START_PATIENCE_S)
        link.relay(self._hear)
        return has_stamps

    async def _begin(self, begin: Begin) -> list[NodeClock | None]:
        schedule = begin.schedule
        is_open = bool(schedule.rate or schedule.speedup)
        self._stage = schedule.stage
        self._dealer = dealer = None if is_open else Dealer(schedule, self._shares)
        numbers: list[list[range]] = dealer.opening() if dealer else [[] for _ in self._links]
        self._told_last = bool(dealer and dealer.is_empty)
        is_capped = is_open and bool(schedule.concurrency)
        return await asyncio.gather(
            *(
                link.begin(schedule.stage, is_capped, Down(numbers=own, last=self._told_last))
                for link, own in zip(self._links, numbers, strict=True)
            )
        )

    def _hear(self, link: Link, up: Up) -> None:
        if up.stage != self._stage:
            return
        for other in self._links if up.releases else ():
            if other is not link:
                other.outgoing().releases.extend(up.releases)
        if self._dealer and not self._told_last:
            if numbers := self._dealer.refill(self._links.index(link), up.taken, time.monotonic()):
                link.outgoing().numbers.append(numbers)
            self._told_last = self._dealer.is_empty
            for other in self._links if self._told_last else ():
                other.outgoing().last = True


def _join(address: str) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR", runtime_env=_NORMAL_PRIORITY)
    except Exception as error:  # Ray raises many kinds; a version mismatch is a RuntimeError.
        cause = textwrap.shorten(str(error), 400, placeholder=" ...")
        raise TokenrigError(
            f"--ray: cannot join the cluster at {address} ({cause}); "
            "run tokenrig on one of its nodes, with the same Python and Ray"
        ) from None


def main() -> None:
    control, sockets = Channel(socket.socket(fileno=int(sys.argv[1]))), socket.socket(fileno=int(sys.argv[2]))
    threading.Thread(target=_end_with_coordinator, daemon=True).start()
    try:
        _join(sys.argv[3])
        asyncio.run(Bridge(control, sockets).serve())
    except TokenrigError as error:
        control.send(Refusal(str(error)))
        control.drain()
        os._exit(0)


def _end_with_coordinator() -> None:
    """Whatever Ray is waiting for. It ends the agents of a job that has gone, and their workers end with them."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
