"""`tokenrig sim`."""

from typing import Any, get_args

import click
from pydantic import ValidationError

from tokenrig.errors import TokenrigError
from tokenrig.sim.settings import Fault, SimSettings


def _flag(setting: str) -> str:
    return f"--{setting[:-1]}" if setting in ("faults", "adapters") else f"--{setting.replace('_', '-')}"


def _option(name: str) -> click.Option:
    field, flag = SimSettings.model_fields[name], _flag(name)
    if name == "faults":
        text = f"Give a share of requests a fault; repeatable. Kinds: {', '.join(get_args(Fault))}."
        return click.Option([flag, name], multiple=True, metavar="KIND=SHARE", help=text)
    if name == "adapters":
        return click.Option([flag, name], multiple=True, metavar="NAME", help=field.description)
    kind = (get_args(field.annotation) or [field.annotation])[0]
    kind = click.Choice(get_args(kind)) if get_args(kind) else kind
    spelling = f"{flag}/--no-{flag[2:]}" if kind is bool else flag
    return click.Option([spelling], type=kind, default=field.default, show_default=True, help=field.description)


def _shares(pairs: tuple[str, ...]) -> dict[str, str]:
    shares = {}
    for pair in pairs:
        kind, equals, share = pair.partition("=")
        if not equals or kind in shares:
            raise TokenrigError(f"--fault {pair!r}: give each kind once, as KIND=SHARE, such as http_429=0.01")
        shares[kind] = share
    return shares


@click.command(
    "sim",
    params=[
        click.Option(["--host"], default="127.0.0.1", show_default=True, help="The address to listen on."),
        click.Option(["--port"], type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one."),
        *map(_option, SimSettings.model_fields),
    ],
)
def command(host: str, port: int, faults: tuple[str, ...], **values: Any) -> None:
    """Serve a simulated OpenAI-compatible engine."""
    from tokenrig.sim.server import explain, serve

    try:
        settings = SimSettings.model_validate({**values, "faults": _shares(faults)})
    except ValidationError as error:
        name, problem = explain(error)
        raise TokenrigError(f"{_flag(name)}: {problem}") from None
    serve(settings, host, port)
