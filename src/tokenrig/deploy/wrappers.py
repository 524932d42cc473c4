"""Putting a wrapper in front of a command, so that its environment and files still reach it."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from tokenrig.errors import TokenrigError

_SCHEDULERS = {"srun", "mpirun", "mpiexec", "jsrun"}
_CONTAINERS = {"docker", "podman"}
_SSH_OPTION_WITH_VALUE = re.compile(r"-[46AaCfGgKkMNnqsTtVvXxYy]*[BbcDEeFIiJLlmOoPpQRSWw]")


def uses(wrapper: Sequence[str], programs: set[str]) -> bool:
    return _position(wrapper, programs) is not None


def is_scheduled(wrapper: Sequence[str]) -> bool:
    return uses(wrapper, _SCHEDULERS)


def goes_elsewhere(wrapper: Sequence[str]) -> bool:
    return uses(wrapper, {"ssh", *_SCHEDULERS}) or any("{host}" in word for word in wrapper)


def wrap(
    wrapper: list[str], command: list[str], env: Mapping[str, str], files: Mapping[str, str], folder: Path, grace: float
) -> list[str]:
    """`grace` is how long a remote process has to end once its connection is gone."""
    ssh, inner = _split_ssh(wrapper)
    devices = env.get("CUDA_VISIBLE_DEVICES")
    if (at := _position(inner, _CONTAINERS)) is not None and "run" in inner[at:]:
        after_run = inner.index("run", at) + 1
        inner[after_run:after_run] = _container_options(inner, env, folder if files else None)
    elif is_scheduled(inner) and devices is not None:
        inner += ["env", f"CUDA_VISIBLE_DEVICES={devices}"]  # the scheduler would overwrite an inherited value
    if not ssh:
        return [*inner, *command]
    return [*ssh, "exec sh -c " + shlex.quote(_remote_script([*inner, *command], env, files, folder, grace))]


def _position(words: Sequence[str], programs: set[str]) -> int | None:
    return next((at for at, word in enumerate(words) if PurePath(word).name in programs), None)


def _split_ssh(wrapper: list[str]) -> tuple[list[str], list[str]]:
    """ssh with its options and destination, and the rest, which runs on the other side."""
    at = _position(wrapper, {"ssh"})
    if at is None:
        return [], list(wrapper)
    at = _skip_options(wrapper, at + 1)
    if at >= len(wrapper):
        raise TokenrigError("deployment: the ssh wrapper has no destination; write `ssh {host}`")
    at = _skip_options(wrapper, at + 1)
    return wrapper[:at], wrapper[at:]


def _skip_options(words: list[str], at: int) -> int:
    while at < len(words) and words[at].startswith("-"):
        at += 2 if _SSH_OPTION_WITH_VALUE.fullmatch(words[at]) else 1
    return at


def _container_options(wrapper: list[str], env: Mapping[str, str], folder: Path | None) -> list[str]:
    given = {word.partition("=")[0] for word in wrapper}
    options = [flag for flag in ("--rm", "--init") if flag not in given]
    if not given & {"--network", "--net"}:
        options += ["--network", "host"]
    for name, value in env.items():
        # A bare name keeps the value off the command line, but sudo clears the environment.
        options += ["-e", f"{name}={value}" if uses(wrapper, {"sudo"}) else name]
    return [*options, "-v", f"{folder}:{folder}:ro"] if folder else options


def _remote_script(
    command: list[str], env: Mapping[str, str], files: Mapping[str, str], folder: Path, grace: float
) -> str:
    """sshd signals nothing when a connection without a terminal ends, so a watchdog waits for sshd's own end."""
    steps = []
    words = [shlex.quote(word) for word in command]
    if files:
        steps.append("d=$(mktemp -d) || exit")
        steps += [f'printf %s {shlex.quote(text)} >"$d"/{shlex.quote(name)}' for name, text in files.items()]
        words = [
            '"$d"'.join(part and shlex.quote(part) for part in word.split(str(folder))) or "''" for word in command
        ]
    watchdog = [
        'trap "" TERM HUP',
        "while kill -0 $PPID && kill -0 $$; do sleep 1; done",
        *(['rm -r "$d"'] if files else []),
        "kill -s TERM -- -$$ || kill $$",
        f"n=0; while kill -0 $$ && [ $((n += 1)) -le {math.ceil(grace)} ]; do sleep 1; done",
        "kill -s KILL -- -$$",
    ]
    variables = [shlex.quote(f"{name}={value}") for name, value in env.items()]
    steps.append(f"({'; '.join(watchdog)}) >/dev/null 2>&1 & exec env {' '.join([*variables, *words])}")
    return "; ".join(steps)
