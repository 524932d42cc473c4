"""Where each process will sit, with its role's keys laid over the deployment's; and what an engine makes of that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenrig.deploy.allocate import Ports
from tokenrig.deploy.machine import Machine
from tokenrig.deploy.wrappers import goes_elsewhere, uses
from tokenrig.errors import TokenrigError
from tokenrig.plan.deployment import Deployment, Role, Router
from tokenrig.plan.overrides import merged

LOOPBACK = "127.0.0.1"
_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True)
class Seat:
    name: str
    role: str
    index: int
    host: str  # to bind
    port: int
    command: list[str] | None
    options: dict[str, Any]
    args: list[str]
    env: dict[str, str]
    gpus: int | None
    wrapper: list[str]

    @property
    def address(self) -> str:
        """The host to connect to."""
        return _WILDCARDS.get(self.host, self.host)

    @property
    def url(self) -> str:
        return self.url_of(self.port)

    @property
    def local(self) -> bool:
        return not goes_elsewhere(self.wrapper)

    def url_of(self, port: int) -> str:
        return f"http://[{self.address}]:{port}" if ":" in self.address else f"http://{self.address}:{port}"


@dataclass(frozen=True)
class Launch:
    """One process as its engine wants it, before GPUs, environment and wrapper."""

    seat: Seat
    command: list[str]
    gpus: int = 0
    defaults: dict[str, str] = field(default_factory=dict)  # variables that yield to inherited ones
    allocated: dict[str, str] = field(default_factory=dict)  # variables that differ by worker, so cannot be inherited
    files: dict[str, str] = field(default_factory=dict)
    other_ports: tuple[int, ...] = ()
    metrics_url: str | None = None


@dataclass(frozen=True)
class Rendering:
    launches: list[Launch]
    model: str | None
    transfer: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Site:
    deployment: Deployment
    workers: list[Seat]
    router: Seat | None
    ports: Ports
    folder: Path
    machine: Machine

    def of_role(self, role: str) -> list[Seat]:
        return [seat for seat in self.workers if seat.role == role]

    def filled(self, words: Sequence[str], seat: Seat) -> list[str]:
        """The user's words with their placeholders replaced. Any other braces, such as JSON's, stay."""
        values = {"host": seat.host, "port": str(seat.port), "role": seat.role, "index": str(seat.index)}
        if self.deployment.model:
            values["model"] = self.deployment.model
        urls = {f"{role}_urls": [worker.url for worker in self.of_role(role)] for role in ("prefill", "decode")}
        if self.router:
            values |= {name: ",".join(each) for name, each in urls.items()}
        result = []
        for word in words:
            listing = re.fullmatch(r"(-[\w-]+=)?\{(prefill_urls|decode_urls)\}", word)
            if listing and self.router:
                result += [(listing[1] or "") + url for url in urls[listing[2]]]
            else:
                result.append(_replaced(word, values))
        return result

    def program(self, seat: Seat, *default: str) -> list[str]:
        return self.filled(seat.command, seat) if seat.command else list(default)


def _replaced(word: str, values: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            needed = "model" if match[1] == "model" else "prefill and decode"
            raise TokenrigError(f"deployment: {match[0]} has no value; add {needed}")
        return values[match[1]]

    return re.sub(r"(?<!\$)\{(host|port|role|index|model|prefill_urls|decode_urls)\}", value, word)


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def seat_all(deployment: Deployment, ports: Ports) -> tuple[list[Seat], Seat | None]:
    """The workers and the router."""
    front_port = deployment.port or ports.take()
    if not (deployment.prefill and deployment.decode):
        return [_worker(deployment, Role(), "server", 0, front_port)], None
    workers = [
        _worker(deployment, role, name, index, ports.take())
        for name, role in (("prefill", deployment.prefill), ("decode", deployment.decode))
        for index in range(role.count)
    ]
    router = _router(deployment, deployment.router or Router(), front_port)
    away = [seat for seat in (*workers, router) if not seat.local and not is_loopback(seat.address)]
    hidden = [seat for seat in workers if is_loopback(seat.address)]
    if away and hidden:
        raise TokenrigError(
            f"deployment: {away[0].name} on {away[0].host} cannot reach {hidden[0].name} on loopback; "
            f"give an address that it can reach in {hidden[0].role}.hosts"
        )
    return workers, router


def _worker(deployment: Deployment, role: Role, kind: str, index: int, port: int) -> Seat:
    name = kind if kind == "server" else f"{kind}-{index}"
    wrapper = (deployment.wrapper or []) if role.wrapper is None else role.wrapper
    host = role.hosts[index % len(role.hosts)] if role.hosts else deployment.host
    return Seat(
        name=name,
        role=kind,
        index=index,
        host=_host(name, host, wrapper, "host" if kind == "server" else f"{kind}.hosts"),
        port=port,
        command=role.command or deployment.command,
        options=merged(deployment.options, role.options),
        args=deployment.args + role.args,
        env=deployment.env | role.env,
        gpus=deployment.gpus if role.gpus is None else role.gpus,
        wrapper=wrapper,
    )


def _router(deployment: Deployment, router: Router, port: int) -> Seat:
    host, wrapper = router.host or deployment.host, router.wrapper
    if wrapper is None:
        shared = deployment.wrapper or []
        wrapper = shared if host or not goes_elsewhere(shared) else []
    host, env = _host("router", host, wrapper, "router.host"), deployment.env | router.env
    return Seat("router", "router", 0, host, port, router.command, router.options, router.args, env, 0, wrapper)


def _host(name: str, host: str | None, wrapper: list[str], key: str) -> str:
    needs_one = uses(wrapper, {"ssh"}) or any("{host}" in word for word in wrapper)
    if needs_one and (host is None or host in _WILDCARDS):
        raise TokenrigError(f"deployment: the wrapper starts {name} on another host; give its address in {key}")
    return host or LOOPBACK
