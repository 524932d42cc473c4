"""Reading a run directory, whether the run is live, killed or finished; and sealing one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import pyarrow as pa

from tokenrig.errors import TokenrigError
from tokenrig.record import files, table
from tokenrig.record.journal import read_journal
from tokenrig.record.model import FORMAT, Manifest, StageRecord
from tokenrig.record.server import ServerPage, ServerSample, read_lines

T = TypeVar("T")


class _Format(msgspec.Struct):
    format: int


class StoredRun:
    """Every property reads the disk afresh, so one object can follow a live run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        folder = Path(os.path.expanduser(path))
        manifest = folder / files.MANIFEST
        if not os.path.isfile(manifest):
            cause = f"it has no {files.MANIFEST}" if os.path.isdir(folder) else "there is no such folder"
            raise TokenrigError(f"{folder} is not a tokenrig run: {cause}; give the folder that `tokenrig run` named")
        if (found := _read_json(manifest, _Format).format) > FORMAT:
            raise TokenrigError(f"{folder} has format {found}, and this tokenrig reads up to {FORMAT}; upgrade it")
        _read_json(manifest, Manifest)
        return cls(folder)

    @property
    def manifest(self) -> Manifest:
        return _read_json(self.path / files.MANIFEST, Manifest)

    @property
    def live(self) -> bool:
        """Whether a process is still measuring into it."""
        return files.is_live(self.path) and self.manifest.end is None

    @property
    def stages(self) -> list[StageRecord]:
        """Those that began, in order, the warm-up first."""
        folder = self.path / files.STAGES
        with _reading(folder):
            names = [name for name in os.listdir(folder) if name.endswith(".json") and not name.startswith(".")]
        return sorted((_read_json(folder / name, StageRecord) for name in names), key=lambda stage: stage.index)

    def stage(self, index: int) -> StageRecord:
        return _read_json(files.stage_file(self.path, index), StageRecord)

    def batches(self, stage: int, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """A stage's records in batches of bounded size, in the order in which they were stored."""
        names = columns or table.SCHEMA.names
        sealed, journal = self.path / files.REQUESTS, files.journal_file(self.path, stage)
        if journal.exists():
            yield from _journal_batches(journal, names)
        elif sealed.exists():
            with _reading(sealed), sealed.open("rb") as file:
                yield from table.read_parquet(file, stage, names)
        elif (self.path / files.SUMMARY).exists() and not files.journal_files(self.path):
            raise TokenrigError(f"{sealed} is missing; restore it from a copy of the run")

    def requests(self) -> pa.Table:
        batches = [batch for stage in self.stages for batch in self.batches(stage.index)]
        return pa.Table.from_batches(batches, table.SCHEMA)

    def server_samples(self, stage: int | None = None) -> list[ServerSample]:
        """The server's figures under common names, in order of time: one stage's, or the whole run's."""
        samples = []
        for index in [each.index for each in self.stages] if stage is None else [stage]:
            with _reading(path := files.server_samples_file(self.path, index)):
                samples += read_lines(path, ServerSample)
        return sorted(samples, key=lambda sample: sample.at_ns)

    def server_pages(self, stage: int) -> list[ServerPage]:
        with _reading(path := files.server_pages_file(self.path, stage)):
            return read_lines(path, ServerPage)

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.replace_file(self.path / files.SUMMARY, files.indented_json(summary))


def seal(path: str | os.PathLike[str]) -> None:
    """Turn a run's journals into requests.parquet. On OSError the journals remain, and the run can still be read."""
    run = StoredRun.open(path)
    if run.live:
        raise TokenrigError(f"{run.path} is still running; wait for it to end, or stop it with Ctrl-C")
    sealed = run.path / files.REQUESTS
    with _only_sealer(run.path):
        journals = files.journal_files(run.path)
        # A summary with no journals means that the records were lost; an empty table would hide that.
        if not sealed.exists() and (journals or not (run.path / files.SUMMARY).exists()):
            with files.replacing(sealed) as file:
                names = table.SCHEMA.names
                table.write_parquet(file, (batch for each in journals for batch in _journal_batches(each, names)))
                file.flush()
                os.fsync(file.fileno())
        for leftover in (*journals, run.path / files.RESERVE, run.path / files.LOCK):
            if leftover.exists():
                leftover.unlink(missing_ok=True)


@contextmanager
def _only_sealer(run: Path) -> Iterator[None]:
    folder = os.open(run, os.O_RDONLY)
    try:
        files.hold_lock(folder)
        yield
    finally:
        os.close(folder)


def _journal_batches(path: Path, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    with _reading(path), path.open("rb") as file:
        yield from table.batches_of(read_journal(file), columns)


def _read_json(path: Path, kind: type[T]) -> T:
    with _reading(path):
        return msgspec.json.decode(path.read_bytes(), type=kind)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError, RecursionError, msgspec.DecodeError, pa.ArrowException) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())[:200]
        raise TokenrigError(f"{path} is damaged or unreadable ({cause}); restore it from a copy of the run") from None
