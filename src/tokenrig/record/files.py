"""The names of a run's files, and how they are replaced and locked."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokenrig.record.model import WARMUP

MANIFEST = "manifest.json"
SUMMARY = "summary.json"
REQUESTS = "requests.parquet"
STAGES = "stages"
LOCK = ".lock"
RESERVE = ".reserve"


def stage_file(run: Path, index: int) -> Path:
    return run / STAGES / f"{'warmup' if index == WARMUP else index}.json"


def journal_file(run: Path, index: int) -> Path:
    return stage_file(run, index).with_suffix(".journal")


def server_samples_file(run: Path, index: int) -> Path:
    return stage_file(run, index).with_suffix(".server.jsonl")


def server_pages_file(run: Path, index: int) -> Path:
    return stage_file(run, index).with_suffix(".series.jsonl")


def journal_files(run: Path) -> list[Path]:
    """In the order in which their stages ran."""
    found = (run / STAGES).glob("*.journal")
    return sorted(found, key=lambda path: int(path.stem) if path.stem.isdecimal() else WARMUP)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def indented_json(value: object) -> bytes:
    # msgspec writes null for NaN and infinity, so the file is strict JSON.
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def hold_lock(descriptor: int) -> None:
    # Some network file systems have no locks, which is no reason to refuse a run.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def is_live(run: Path) -> bool:
    """Whether a process is still writing the run. The kernel frees the lock however that process ends."""
    try:
        with (run / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
