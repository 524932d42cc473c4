"""SGLang, alone or behind its router."""

from tokenrig.deploy.engines.flags import agreed_transfer, flags, port_from, size_in, value_in
from tokenrig.deploy.engines.routers import router
from tokenrig.deploy.engines.seats import Launch, Rendering, Seat, Site

_BACKEND = "--disaggregation-transfer-backend"
_BOOTSTRAP = "--disaggregation-bootstrap-port"


def render(site: Site) -> Rendering:
    launches = [_worker(site, seat) for seat in site.workers]
    model = value_in(launches[-1].command, "--served-model-name") or site.deployment.model
    if not site.router:
        return Rendering(launches, model)
    backends = {value_in(each.command, _BACKEND) or "mooncake" for each in launches}
    transfer = agreed_transfer(site.deployment.transfer, backends, _BACKEND)
    bootstrap_ports = {each.seat.name: each.other_ports[0] for each in launches if each.other_ports}
    program = site.program(site.router, "python3", "-m", "sglang_router.launch_router")
    front = router(site, site.router, program, {"--pd-disaggregation": True}, bootstrap_ports)
    return Rendering([*launches, front], model, transfer)


def _worker(site: Site, seat: Seat) -> Launch:
    defaults: dict[str, object] = {"--enable-metrics": True, "--enable-cache-report": True}
    if site.router:
        defaults |= {"--disaggregation-mode": seat.role, _BACKEND: site.deployment.transfer or "nixl"}
    if seat.role == "prefill":
        defaults[_BOOTSTRAP] = site.ports.take()
    command = [
        *site.program(seat, "python3", "-m", "sglang.launch_server"),
        "--model-path",
        site.deployment.model or "",
    ]
    command += flags(site, seat, defaults)
    gpus = size_in(command, "--tp-size", "--tensor-parallel-size", "--tp")
    gpus *= size_in(command, "--pp-size", "--pipeline-parallel-size", "--pp")
    if "--enable-dp-attention" not in command:  # with it, the data-parallel ranks are the tensor-parallel ones
        gpus *= size_in(command, "--dp-size", "--data-parallel-size", "--dp")
    ports = (port_from(value_in(command, _BOOTSTRAP) or 8998, _BOOTSTRAP),) if seat.role == "prefill" else ()
    metrics_url = f"{seat.url}/metrics" if "--enable-metrics" in command else None
    return Launch(seat, command, gpus, other_ports=ports, metrics_url=metrics_url)
