"""vLLM, alone or behind vllm-router."""

import json
import re

from tokenrig.deploy.engines.flags import agreed_transfer, flag_of, flags, port_from, size_in, value_in
from tokenrig.deploy.engines.routers import vllm_router
from tokenrig.deploy.engines.seats import Launch, Rendering, Seat, Site
from tokenrig.errors import TokenrigError

_CONNECTORS = {"nixl": "NixlConnector", "mooncake": "MooncakeConnector"}
_NAMED = {"nixl": r"Nixl(Pull|Push)?Connector", "mooncake": "MooncakeConnector"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_CONFIG = "--kv-transfer-config"
_SIDE_CHANNEL = "VLLM_NIXL_SIDE_CHANNEL_PORT"
_BOOTSTRAP = "VLLM_MOONCAKE_BOOTSTRAP_PORT"


def render(site: Site) -> Rendering:
    launches = [_worker(site, seat) for seat in site.workers]
    model = value_in(launches[-1].command, "--served-model-name") or site.deployment.model
    if not site.router:
        return Rendering(launches, model)
    transfer = agreed_transfer(site.deployment.transfer, {_transfer(each.command) for each in launches}, _CONFIG)
    bootstrap_ports = {each.seat.name: each.other_ports[0] for each in launches if _BOOTSTRAP in each.allocated}
    return Rendering([*launches, vllm_router(site, site.router, transfer, bootstrap_ports)], model, transfer or None)


def _worker(site: Site, seat: Seat) -> Launch:
    defaults: dict[str, object] = {"--enable-prompt-tokens-details": True}
    if site.router:
        connector = _CONNECTORS[site.deployment.transfer or "nixl"]
        defaults[_CONFIG] = {"kv_connector": connector, "kv_role": _KV_ROLES[seat.role]}
    command = [*site.program(seat, "vllm"), "serve", site.deployment.model or ""]
    command += flags(site, seat, defaults, negates=True)
    if site.router and any(flag_of(word).startswith(f"{_CONFIG}.") for word in command if word.startswith("--")):
        raise TokenrigError(
            f"deployment: vLLM would drop tokenrig's {_CONFIG} for the dotted form; "
            "write options: {kv_transfer_config: {KEY: VALUE}}"
        )
    ranks = size_in(command, "--data-parallel-size", "-dp")
    gpus = size_in(command, "--data-parallel-size-local", "-dpl", "--data-parallel-size", "-dp")
    gpus *= size_in(command, "--tensor-parallel-size", "-tp") * size_in(command, "--pipeline-parallel-size", "-pp")
    gpus *= size_in(command, "--prefill-context-parallel-size", "-pcp")
    allocated: dict[str, str] = {}
    ports: tuple[int, ...] = ()
    transfer = _transfer(command) if site.router else None
    if transfer == "nixl":
        ports = _ports(site, seat, _SIDE_CHANNEL, ranks)
        allocated = {"VLLM_NIXL_SIDE_CHANNEL_HOST": seat.address, _SIDE_CHANNEL: str(ports[0])}
    elif transfer == "mooncake" and seat.role == "prefill":
        ports = _ports(site, seat, _BOOTSTRAP, 1)
        allocated = {_BOOTSTRAP: str(ports[0])}
    quiet = {"VLLM_NO_USAGE_STATS": "1"}
    return Launch(seat, command, gpus, quiet, allocated, other_ports=ports, metrics_url=f"{seat.url}/metrics")


def _ports(site: Site, seat: Seat, variable: str, count: int) -> tuple[int, ...]:
    chosen = seat.env.get(variable)
    first = site.ports.take(count) if chosen is None else port_from(site.filled([chosen], seat)[0], variable)
    return tuple(range(first, first + count))


def _transfer(command: list[str]) -> str:
    """Empty for a connector that we do not know. One of ours may be nested in a MultiConnector."""
    config = value_in(command, _CONFIG) or "{}"
    try:
        json.loads(config)
    except (ValueError, RecursionError):
        raise TokenrigError(f"deployment: {_CONFIG} is not JSON; write it as keys under options") from None
    return next((name for name, pattern in _NAMED.items() if re.search(pattern, config)), "")
