"""The server's own figures, as lines of JSON that are appended while a stage runs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

GAUGES = ("running", "waiting", "kv_usage", "power_w", "gpu_util", "gpus")  # every other common name is a counter


class ServerSample(msgspec.Struct):
    at_ns: int
    source: str
    values: dict[str, float]  # under common names; counters are as scraped
    engine: str | None = None  # None for a source that has only GPU figures


class Series(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


class ServerPage(msgspec.Struct):
    """The engine's series under its own names: all of them at each end of a stage, and in between its gauges."""

    at_ns: int
    source: str
    whole: bool
    lines: list[str]  # in Prometheus's text format, since parsing them all would cost too much during a run

    def series(self) -> list[Series]:
        return list(parse_lines(self.lines))


def parse_lines(lines: Iterable[str]) -> Iterator[Series]:
    """Lines that are malformed or hold no finite number are left out."""
    from prometheus_client.parser import text_fd_to_metric_families

    for line in lines:
        with suppress(ValueError, IndexError, OverflowError):
            for family in text_fd_to_metric_families([line]):  # type: ignore[arg-type]
                yield from (Series(s.name, s.labels, float(s.value)) for s in family.samples if math.isfinite(s.value))


def append_line(path: Path, value: ServerSample | ServerPage) -> None:
    line = msgspec.json.encode(value) + b"\n"
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(line) < len(line):  # the disk is full, and no line may follow half of one
            file.truncate(size)


def read_lines(path: Path, kind: type[T]) -> list[T]:
    """A kill can leave the last line torn."""
    decoder = msgspec.json.Decoder(kind)
    with suppress(FileNotFoundError), path.open("rb") as file:
        return [decoder.decode(line) for line in file if line.endswith(b"\n")]
    return []
