import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from msgspec.structs import asdict
from record.handmade import manifest, request, series, store

from tokenrig.errors import TokenrigError
from tokenrig.record.model import WARMUP, StageRecord
from tokenrig.record.reader import StoredRun, seal
from tokenrig.record.writer import RunWriter

START = """
import os, resource, signal, sys
from record.handmade import *
writer = RunWriter.create(sys.argv[1])
writer.write_manifest(manifest(end=None))
writer.write_stage(StageRecord(0, {}, 0))
writer.append(series(3))
"""


def in_a_process(code, path):
    command = [sys.executable, "-c", START + code, str(path)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], check=False).returncode


def test_records_are_the_same_from_journals_and_parquet(tmp_path):
    records = [*series(2, stage=WARMUP), *series(9000), request(stage=1, events=(), message="é\0", error_ns=[4])]
    run = store(tmp_path, records)
    expected = [asdict(record) for record in records]
    assert run.requests().to_pylist() == expected
    for _ in range(2):
        seal(tmp_path)
        assert run.requests().to_pylist() == pq.read_table(tmp_path / "requests.parquet").to_pylist() == expected
    assert [batch.to_pydict() for batch in run.batches(1, ["message"])] == [{"message": ["é\0"]}]
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == [
        *("0.json", "1.json", "manifest.json", "requests.parquet", "warmup.json")
    ]


def test_a_journal_cut_anywhere_gives_its_whole_frames(tmp_path):
    run = store(tmp_path, series(1))
    journal = tmp_path / "stages/0.journal"
    frame = journal.read_bytes()
    for tail in (*(frame[:cut] for cut in range(len(frame))), bytes(99)):
        journal.write_bytes(frame + tail)
        assert run.requests().num_rows == 1


def test_a_failed_write_leaves_no_torn_frame_before_later_ones(tmp_path):
    code = """
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
try:
    writer.append(series(500))
except OSError:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.append(series(2))
"""
    assert in_a_process(code, tmp_path) == 0
    assert StoredRun.open(tmp_path).requests().num_rows == 5


def test_a_killed_run_can_be_sealed(tmp_path):
    assert in_a_process("os.kill(os.getpid(), signal.SIGKILL)", tmp_path) == -9
    seal(tmp_path)
    assert pq.read_table(tmp_path / "requests.parquet").num_rows == 3
    assert not list(tmp_path.glob(".*"))


def test_a_live_run_is_read_but_not_sealed(tmp_path):
    writer = RunWriter.create(str(tmp_path))
    writer.write_manifest(manifest(end=None))
    run = StoredRun.open(tmp_path)
    for started in (1, 2):
        writer.write_stage(StageRecord(0, {}, 0, started=started))
        writer.append(series(1))
        assert run.stages[0].started == run.requests().num_rows == started
    with pytest.raises(TokenrigError, match="still running"):
        seal(tmp_path)
    writer.close()
    assert not run.live


def test_a_column_that_an_older_file_lacks_reads_as_its_default(tmp_path):
    run = store(tmp_path, series(2))
    seal(tmp_path)
    file = tmp_path / "requests.parquet"
    pq.write_table(pq.read_table(file).drop_columns(["error_ns", "new_connection", "hidden_tokens"]), file)
    assert run.requests().to_pylist() == [asdict(record) for record in series(2)]


@pytest.mark.parametrize("content", [b"\x03\0\0\0abc", b"\x01\0\0\0\xc1 []"])
@pytest.mark.parametrize("name", ["manifest.json", "stages/0.json", "stages/0.journal", "requests.parquet"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    store(tmp_path, series())
    if name == "requests.parquet":
        seal(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TokenrigError, match=f"{name} is damaged"):
        StoredRun.open(tmp_path).requests()


def test_lost_records_do_not_read_as_an_empty_run(tmp_path):
    run = store(tmp_path, series())
    seal(tmp_path)
    run.write_summary({"rate": float("inf")})
    assert json.loads((tmp_path / "summary.json").read_text()) == {"rate": None}
    (tmp_path / "requests.parquet").unlink()
    seal(tmp_path)
    with pytest.raises(TokenrigError, match="is missing"):
        run.requests()


def test_what_is_not_a_readable_run(tmp_path):
    with pytest.raises(TokenrigError, match="not a tokenrig run"):
        StoredRun.open(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(TokenrigError, match="upgrade"):
        StoredRun.open(tmp_path)


@pytest.mark.parametrize(
    ("out", "words"),
    [("run", "holds a run"), (".", "other files"), ("run/manifest.json", "cannot write"), ("a\0", "cannot write")],
)
def test_nothing_is_overwritten(tmp_path, out, words):
    store(tmp_path / "run", series())
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(TokenrigError, match=words):
        RunWriter.create(f"{tmp_path}/{out}")
    assert sorted(tmp_path.rglob("*")) == before


def test_default_folders_differ_and_discard_removes_only_what_was_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    writers = [RunWriter.create(out) for out in (None, None, None, "mine", "a/b/c")]
    assert len({writer.path for writer in writers}) == 5
    for writer in reversed(writers):
        writer.write_manifest(manifest())
        writer.discard()
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


def test_the_writer_needs_no_heavy_import():
    code = "import sys, tokenrig.record.writer; sys.exit(bool({'numpy', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
