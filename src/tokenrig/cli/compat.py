"""`tokenrig compat`."""

import os
from importlib import import_module

import click

from tokenrig.errors import TokenrigError
from tokenrig.wording import suggestion

_PACKAGES = {"inference-perf": "inference_perf", "vllm": "bench_serve", "trtllm": "bench_serve", "aiperf": "aiperf"}
_STRICT = "--tokenrig-strict"


@click.command("compat", context_settings={"allow_interspersed_args": False})
@click.option(_STRICT, "strict", is_flag=True, help="Exit as `tokenrig run` would. Also TOKENRIG_STRICT=1.")
@click.argument("tool", shell_complete=lambda _, __, typed: [tool for tool in _PACKAGES if tool.startswith(typed)])
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(strict: bool, tool: str, args: tuple[str, ...]) -> None:
    """Act as another tool: take its flags and configs, and write its reports, from tokenrig's measurements.

    \b
    tokenrig compat inference-perf --config_file config.yml
    tokenrig compat vllm bench serve --model M --num-prompts 100
    tokenrig compat trtllm --model M --dataset-name random --random-ids
    tokenrig compat aiperf profile --model M --url localhost:8000 --streaming
    """
    if tool not in _PACKAGES:
        raise TokenrigError(f"unknown tool '{tool}'; {suggestion(tool, _PACKAGES)}")
    strict = strict or _STRICT in args or os.environ.get("TOKENRIG_STRICT") == "1"
    main = import_module(f"tokenrig.compat.{_PACKAGES[tool]}.main").main
    raise click.exceptions.Exit(main(tool, [arg for arg in args if arg != _STRICT], strict))
