"""`tokenrig completion`, and the answers that its scripts ask for."""

from typing import Any, Literal, get_args, get_origin

import click
from click.shell_completion import CompletionItem, shell_complete

from tokenrig.cli.flags import ANY_KEY, PlanCommand

_PATHS = {"FILE", "PATH", "PLAN", "RUN", "SUITE"}


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]), metavar="SHELL")
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and values. SHELL is bash, zsh or fish.

    \b
    eval "$(tokenrig completion bash)"    in ~/.bashrc
    eval "$(tokenrig completion zsh)"     in ~/.zshrc, after compinit
    tokenrig completion fish | source     in ~/.config/fish/config.fish
    """
    answer_shell(context.find_root().command, f"{shell}_source")


def answer_shell(root: click.Command, instruction: str) -> int:
    return shell_complete(root, {}, "tokenrig", "_TOKENRIG_COMPLETE", instruction)


def offer_values(command: click.Command) -> None:
    """Our parameters are plain text, for which click offers nothing. This is for a command that will not be run."""
    keys = {flag.parameter: flag.key for flag in command.flags} if isinstance(command, PlanCommand) else {}
    for parameter in command.params:
        if isinstance(parameter.type, click.Choice | click.Path) or getattr(parameter, "is_flag", False):
            continue
        words = set((parameter.metavar or parameter.human_readable_name).strip("[].").upper().split("|"))
        if words & _PATHS:
            parameter.type = click.Path()
        elif "DIR" in words:
            parameter.type = click.Path(file_okay=False)
        elif parameter.name in keys:
            parameter.type = _PlanValue(keys[parameter.name])


class _PlanValue(click.types.StringParamType):
    def __init__(self, key: str) -> None:
        self.key = key

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        from tokenrig.plan.keys import all_keys, fields_of, type_at
        from tokenrig.plan.schema import Plan

        if self.key == ANY_KEY:
            choices = [".".join(key) for key in all_keys(Plan) if not fields_of(type_at(Plan, key))]
        else:
            kind = type_at(Plan, tuple(self.key.split(".")))
            choices = list(get_args(kind)) if get_origin(kind) is Literal else []
        return [CompletionItem(choice) for choice in choices if choice.startswith(incomplete)]
