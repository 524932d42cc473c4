"""Any program that serves an OpenAI-style API."""

from tokenrig.deploy.engines.seats import Launch, Rendering, Seat, Site
from tokenrig.errors import TokenrigError


def render(site: Site) -> Rendering:
    deployment = site.deployment
    launches = [as_written(site, seat) for seat in (*site.workers, site.router) if seat]
    # A lone server is asked for its model's name, which need not be the path that it was given.
    is_path = not site.router and mentions(site.workers[0], "{model}")
    notes = []
    if site.router and not deployment.devices and all(seat.gpus is None for seat in site.workers):
        notes.append("No GPUs are assigned; if the workers need some, set gpus so that they do not share them.")
    return Rendering(launches, None if is_path else deployment.model, deployment.transfer, notes)


def mentions(seat: Seat, placeholder: str) -> bool:
    return any(placeholder in word for word in (*(seat.command or ()), *seat.args, *seat.env.values(), *seat.wrapper))


def as_written(site: Site, seat: Seat) -> Launch:
    is_worker = seat.role in ("prefill", "decode")
    if not mentions(seat, "{port}") and (is_worker or not site.deployment.port):
        other_way = "" if is_worker else ", or give the port that it uses as deployment.port"
        raise TokenrigError(f"deployment: {seat.name} is not told its port; put {{port}} in its command{other_way}")
    command = site.filled([*(seat.command or ()), *seat.args], seat)
    return Launch(seat, command, metrics_url=f"{seat.url}/metrics" if is_worker else None)
