"""vllm-router and SGLang's router, which share their ancestry and most of their flags."""

import math
from collections.abc import Mapping
from typing import Any

from tokenrig.deploy.engines.flags import flags, port_from, value_in
from tokenrig.deploy.engines.seats import Launch, Seat, Site

# tokenrig's own timeouts decide when a request has taken too long.
REQUEST_TIMEOUT_S = 86_400


def vllm_router(site: Site, seat: Seat, transfer: str | None, bootstrap_ports: Mapping[str, int]) -> Launch:
    own = {"--vllm-pd-disaggregation": True, "--kv-connector": "mooncake" if transfer == "mooncake" else None}
    return router(site, seat, site.program(seat, "vllm-router"), own, bootstrap_ports)


def router(
    site: Site, seat: Seat, program: list[str], own: dict[str, Any], bootstrap_ports: Mapping[str, int]
) -> Launch:
    defaults = own | {
        "--policy": "round_robin",
        "--prometheus-host": seat.host,
        "--prometheus-port": site.ports.take(),
        "--worker-startup-check-interval": 1,
        "--worker-startup-timeout-secs": math.ceil(site.deployment.ready_timeout),
        "--request-timeout-secs": REQUEST_TIMEOUT_S,
        "--disable-retries": True,  # a retry would hide a failure
    }
    command = [*program, *flags(site, seat, defaults)]
    for worker in site.workers:
        command += [f"--{worker.role}", worker.url]
        if worker.name in bootstrap_ports:
            command.append(str(bootstrap_ports[worker.name]))
    port = port_from(value_in(command, "--prometheus-port") or 29_000, "--prometheus-port")
    return Launch(seat, command, other_ports=(port,), metrics_url=f"{seat.url_of(port)}/metrics")
