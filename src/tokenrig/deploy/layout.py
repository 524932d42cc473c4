"""What a deployment comes to: the processes to start, and where they will listen."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Process:
    name: str  # "server", "prefill-0", "decode-1" or "router"
    role: str  # "server", "prefill", "decode" or "router"
    command: list[str]  # with its wrapper
    env: dict[str, str]  # laid over the inherited environment
    files: dict[str, str]  # name to text, to be written in the deployment's folder
    url: str
    health_url: str
    metrics_url: str | None
    ports: tuple[int, ...]  # all that it will bind
    local: bool
    gpus: tuple[str, ...]  # empty if it needs none, or if something else assigns them


@dataclass(frozen=True)
class Layout:
    processes: list[Process]  # in the order to start them; the router is last
    url: str
    model: str | None  # the name to ask for, where the plan tells it
    gpus: int
    notes: list[str]
    secrets: tuple[str, ...] = field(repr=False)
    transfer: str | None = None  # the backend in effect, where it is known
