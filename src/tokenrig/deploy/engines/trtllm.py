"""TensorRT-LLM, alone or behind its proxy. Its options are YAML files."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tokenrig.deploy.engines.flags import agreed_transfer, value_in, whole
from tokenrig.deploy.engines.routers import REQUEST_TIMEOUT_S
from tokenrig.deploy.engines.seats import Launch, Rendering, Seat, Site
from tokenrig.errors import TokenrigError
from tokenrig.plan.overrides import merged

_ROLES = {"prefill": "context", "decode": "generation"}
_SIZES = {
    "tensor_parallel_size": "--tp-size",
    "pipeline_parallel_size": "--pp-size",
    "context_parallel_size": "--cp-size",
}
# Per-request timings are the only proof that a KV cache moved.
_TIMINGS = {"return_perf_metrics": True, "perf_metrics_max_requests": 100_000}


def render(site: Site) -> Rendering:
    model, notes = _served_name(site), _missing_options(site)
    if not site.router:
        return Rendering([_worker(site, site.workers[0])], model, notes=notes)
    backends = {_backend(_config(site, seat)) for seat in site.workers}
    transfer = agreed_transfer(site.deployment.transfer, backends, "cache_transceiver_config.backend")
    workers = [_mpi_world(site)] if transfer == "mpi" else [_worker(site, seat) for seat in site.workers]
    if not site.of_role("prefill"):
        notes.append("With no prefill worker, nothing is transferred and the text is rubbish.")
    return Rendering([*workers, _proxy(site, site.router)], model, transfer, notes)


def _served_name(site: Site) -> str:
    """A model in a folder is served under the folder's own name."""
    model, seat = site.deployment.model or "", site.workers[-1]
    is_folder = model.startswith(("/", ".")) or os.path.isdir(model)
    return value_in(site.filled(seat.args, seat), "--served-model-name") or (Path(model).name if is_folder else model)


def _missing_options(site: Site) -> list[str]:
    """A converted file keeps this key only if the file that it names was not found."""
    problems = [
        f"extra_llm_api_config_path {name} was not read, so this case cannot run; convert or run it from "
        "TensorRT-LLM's repository, or put that file's options in place of the key"
        for name in dict.fromkeys(str(seat.options.get("extra_llm_api_config_path") or "") for seat in site.workers)
        if name
    ]
    if problems and not site.machine.dry_run:
        raise TokenrigError(f"deployment: {problems[0]}")
    return problems


def _yaml(config: dict[str, Any]) -> str:
    """Nothing is folded or needlessly escaped, so that a secret can be found in the text and hidden."""
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=math.inf)


def _config(site: Site, seat: Seat) -> dict[str, Any]:
    transceiver = {"cache_transceiver_config": {"backend": (site.deployment.transfer or "nixl").upper()}}
    return _laid_over(transceiver | _TIMINGS if site.router else {}, seat.options)


def _laid_over(defaults: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A null removes one of our defaults."""
    return {key: value for key, value in merged(defaults, options).items() if value is not None or key not in defaults}


def _backend(config: dict[str, Any]) -> str:
    transceiver = config.get("cache_transceiver_config")
    if not isinstance(transceiver, dict) or not transceiver["backend"]:
        raise TokenrigError("deployment: cache_transceiver_config needs a backend; leave it out and set transfer")
    backend = str(transceiver["backend"]).lower()
    return "nixl" if backend == "default" else backend


def _gpus(seat: Seat) -> int:
    return math.prod(
        whole(seat.options.get(key, value_in(seat.args, flag, f"--{key.replace('_', '-')}") or 1), key)
        for key, flag in _SIZES.items()
    )


def _variables(site: Site) -> dict[str, str]:
    alone = {"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "1"} if site.router and not site.of_role("prefill") else {}
    return {"TRTLLM_NO_USAGE_STATS": "1"} | alone


def _worker(site: Site, seat: Seat) -> Launch:
    if value_in(seat.args, "--host", "--port", "--config", "--extra-llm-api-options"):
        raise TokenrigError("deployment: args cannot hold the host, port or config; use host, port and options")
    config, name = _config(site, seat), f"{seat.name}.yaml"
    command = [*site.program(seat, "trtllm-serve"), site.deployment.model or ""]
    command += ["--backend", str(config.pop("backend", "pytorch")), "--config", str(site.folder / name)]
    command += ["--host", seat.host, "--port", str(seat.port)]
    if site.router:
        command += ["--server_role", _ROLES[seat.role]]
    return Launch(
        seat,
        command + site.filled(seat.args, seat),
        _gpus(seat),
        _variables(site),
        files={name: _yaml(config)},
        metrics_url=f"{seat.url}/prometheus/metrics" if config.get("return_perf_metrics") else None,
    )


def _servers(site: Site) -> dict[str, dict[str, Any]]:
    if any(":" in seat.address for seat in site.workers):
        raise TokenrigError("deployment: TensorRT-LLM's proxy cannot read IPv6 addresses; give the hosts by name")
    urls = {name: [f"{seat.address}:{seat.port}" for seat in site.of_role(role)] for role, name in _ROLES.items()}
    return {f"{name}_servers": {"num_instances": len(each), "urls": each} for name, each in urls.items()}


def _mpi_world(site: Site) -> Launch:
    """MPI moves data only within one world, so one mpirun starts all the workers."""
    first, last = site.workers[0], site.workers[-1]
    for key in ("command", "args", "env", "wrapper", "host"):
        if any(getattr(seat, key) != getattr(first, key) for seat in site.workers):
            raise TokenrigError(f"deployment: one mpirun starts all workers of an mpi transfer; give them one {key}")
    config: dict[str, Any] = {"model": site.deployment.model, **_servers(site)}
    for seat in site.workers:
        config[f"{_ROLES[seat.role]}_servers"] |= {"backend": "pytorch"} | _config(site, seat)
    ranks = sum(map(_gpus, site.workers))
    command = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        str(ranks),
        *site.program(last, "trtllm-serve"),
    ]
    command += ["disaggregated_mpi_worker", "-c", str(site.folder / "workers.yaml"), *site.filled(last.args, last)]
    return Launch(
        replace(
            last, name="workers", gpus=sum(_gpus(seat) if seat.gpus is None else seat.gpus for seat in site.workers)
        ),
        command,
        defaults=_variables(site),
        files={"workers.yaml": _yaml(config)},
        other_ports=tuple(seat.port for seat in site.workers[:-1]),
    )


def _proxy(site: Site, seat: Seat) -> Launch:
    if {"hostname", "port"} & seat.options.keys():
        raise TokenrigError("deployment: router.options cannot hold the address; use router.host and deployment.port")
    ours = {"hostname": seat.host, "port": seat.port, "backend": "pytorch", "max_retries": 0}
    config = _laid_over(ours | _TIMINGS | _servers(site), seat.options)
    command = [*site.program(seat, *(site.deployment.command or ["trtllm-serve"])), "disaggregated"]
    command += ["-c", str(site.folder / "router.yaml")]
    if not value_in(seat.args, "-t", "--server-start-timeout"):
        command += ["-t", str(math.ceil(site.deployment.ready_timeout))]
    if not value_in(seat.args, "-r", "--request-timeout"):
        command += ["-r", str(REQUEST_TIMEOUT_S)]
    return Launch(
        seat,
        command + site.filled(seat.args, seat),
        defaults=_variables(site),
        files={"router.yaml": _yaml(config)},
        metrics_url=f"{seat.url}/prometheus/metrics/",  # unlike a worker, it redirects without the slash
    )
