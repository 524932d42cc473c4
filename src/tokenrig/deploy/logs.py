"""Which log lines are fatal, and which explain a failure."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

# Not a bare "out of memory": healthy engines say that in advice, and when they preempt a request.
_FATAL = (
    "CUDA out of memory",
    "HIP out of memory",
    "rror: out of memory",
    "OutOfMemoryError",
    "EngineDeadError",
    "EngineCore encountered a fatal error",
    "EngineCore failed to start",
    "Scheduler hit an exception",
    "Hang detected",
    "PMI2_Init failed to initialize",
    "no active messages transport",
)
# TensorRT-LLM's tuner runs out of memory on purpose. The engines can log prompts and replies, which may say anything.
_EXCUSES = [
    "[Autotuner]",
    *("Received request ", " details: prompt: ", " JSON body: ", "Generated response "),  # vLLM
    *("Receive: obj=", "Receive OpenAI: obj=", "Finish: obj=", '"event": "request.'),  # SGLang
]

_TRACEBACK = "Traceback (most recent call last)"
_EXCEPTION = re.compile(r"(?<![\w.])[\w.]{0,100}(Error|Exception|Exit|Interrupt)(: .*|$)")
_COMPLAINT = re.compile(r"\b(error|fatal|failed|panicked|couldn't|cannot)\b", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_RECENT_BYTES = 256 * 1024
_RECENT_LINES = 500
_LONGEST_LINE = 400
_TAIL = 5
_MOST_ERRORS = 3


def fatal_phrases(own: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each with the words that make a line harmless all the same. The user's `own` have none."""
    return [(phrase, _EXCUSES) for phrase in _FATAL] + [(phrase, []) for phrase in own]


def recent_lines(log: Path) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _RECENT_BYTES))
            text = file.read(_RECENT_BYTES).decode(errors="replace")
    except OSError:
        return []
    return [printable(line) for line in text.splitlines() if line.strip()][-_RECENT_LINES:]


def printable(line: str) -> str:
    line = _COLOUR.sub("", line[: 2 * _LONGEST_LINE]).rstrip()[:_LONGEST_LINE]
    return "".join(char if char.isprintable() else " " for char in line)


def root_error(lines: list[str]) -> str | None:
    """The first traceback's exception: those after it mostly say that something else has died."""
    if raised := _raised(lines):
        return lines[raised[0]].strip()
    return lines[(_complaints(lines) or [-1])[0]].strip() if lines else None


def excerpt(lines: list[str]) -> list[str]:
    """The first errors, where the first was raised, and the last lines."""
    raised = _raised(lines)
    wanted = {*(raised or _complaints(lines))[:_MOST_ERRORS], *range(len(lines))[-_TAIL:]}
    if raised:
        wanted.update(range(max(0, raised[0] - 3), raised[0]))
    shown: list[str] = []
    for number in sorted(wanted):
        shown += ["...", lines[number]] if shown and number - 1 not in wanted else [lines[number]]
    return shown


def _raised(lines: list[str]) -> list[int]:
    found, inside = [], False
    for number, line in enumerate(lines):
        if _TRACEBACK in line:
            inside = True
        elif inside and (match := _EXCEPTION.search(line)) and not _is_source(line, match.start()):
            found.append(number)
            inside = False
    return found


def _is_source(line: str, start: int) -> bool:
    return line[:start].endswith(("    ", "raise ", "except "))


def _complaints(lines: list[str]) -> list[int]:
    return [number for number in range(len(lines))[-4 * _TAIL :] if _COMPLAINT.search(lines[number])]
