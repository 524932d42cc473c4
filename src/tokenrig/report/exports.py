"""Tables of requests and of stages, as CSV, JSONL or Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from tokenrig.analysis.comparison_setup import flattened
from tokenrig.analysis.latencies import LATENCY_COLUMNS, latencies_in, numbers_in, values_in
from tokenrig.record.reader import StoredRun
from tokenrig.record.table import SCHEMA

LabelledRun = tuple[str, StoredRun, dict[str, Any]]

_LOADS = {"concurrency": pa.int64(), "rate": pa.float64(), "speedup": pa.float64()}
_NAMES = ("conversation", "call", "status")
_TIMES = ("start_ms", "ttft_ms", "tpot_ms", "e2e_ms", "send_lag_ms")
_DETAILS = (
    *("input_tokens", "output_tokens", "cached_tokens", "requested_input_tokens", "requested_output_tokens"),
    *("finish_reason", "http_status", "kind", "message", "workload", "model", "target"),
)
_READ = tuple(dict.fromkeys((*_NAMES, *_DETAILS, *LATENCY_COLUMNS, "start_ns", "send_lag_ns")))
_REQUESTS = pa.schema(
    [
        ("run", pa.string()),
        ("stage", pa.int64()),
        *_LOADS.items(),
        *map(SCHEMA.field, _NAMES),
        *((name, pa.float64()) for name in _TIMES),
        *map(SCHEMA.field, _DETAILS),
    ]
)
# Their keys come from the run, and would make other columns for each.
_NOT_COLUMNS = ("failures", "cancellations", "token_sources", "settings")


def write_requests(file: BinaryIO, suffix: str, runs: Sequence[LabelledRun]) -> None:
    schema = _REQUESTS if runs[1:] else _REQUESTS.remove(0)
    _write(file, suffix, schema, (batch for label, run, _ in runs for batch in _request_batches(label, run, schema)))


def write_stages(file: BinaryIO, suffix: str, runs: Sequence[LabelledRun]) -> None:
    rows = []
    for label, _, summary in runs:
        for index, stage in enumerate(summary["stages"]):
            kept = {key: value for key, value in stage.items() if key not in _NOT_COLUMNS}
            row: dict[str, Any] = {"run": label} if runs[1:] else {}
            row |= {"stage": index, "simulated": summary["simulated"]}
            rows.append(row | {key: value for key, value in flattened(kept) if not isinstance(value, list | tuple)})
    found = dict.fromkeys(name for row in rows for name in row)
    # A group of figures that one stage lacks is a lone null there, which needs no column beside the group's own.
    names = [name for name in found if not any(other.startswith(f"{name}.") for other in found)] or ["stage"]
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    _write(file, suffix, table.schema, table.to_batches())


def _request_batches(label: str, run: StoredRun, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for stage in run.stages:
        constants = {"run": label, "stage": stage.index} | {key: stage.load.get(key) for key in _LOADS}
        for batch in run.batches(stage.index, _READ):
            columns = {name: batch[name] for name in (*_NAMES, *_DETAILS)} | _times(batch)
            for name, value in constants.items():
                columns[name] = pa.repeat(pa.scalar(value, _REQUESTS.field(name).type), len(batch))
            yield pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)


def _times(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    """As in the summary, only a request that succeeded has latencies."""
    succeeded, latencies = values_in(batch, "status") == "succeeded", latencies_in(batch)
    nanoseconds = {
        "start_ms": numbers_in(batch, "start_ns"),
        **{f"{name}_ms": np.where(succeeded, getattr(latencies, name), np.nan) for name in ("ttft", "tpot", "e2e")},
        "send_lag_ms": numbers_in(batch, "send_lag_ns"),
    }
    return {name: pa.array(values / 1e6, mask=np.isnan(values)) for name, values in nanoseconds.items()}


def _write(file: BinaryIO, suffix: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    if suffix == ".jsonl":
        for batch in batches:
            file.write(msgspec.json.Encoder().encode_lines(batch.to_pylist()))
    elif suffix == ".csv":
        with pyarrow.csv.CSVWriter(file, schema) as writer:
            for batch in batches:
                writer.write_batch(pa.RecordBatch.from_arrays(list(map(_inert, batch.columns)), schema=schema))
    else:
        with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(batch)


def _inert(column: pa.Array) -> pa.Array:
    """Text with no control characters, and with an apostrophe where a spreadsheet would see a formula."""
    if not pa.types.is_string(column.type):
        return column
    one_line = pc.replace_substring_regex(column, r"[\x00-\x1f\x7f-\x9f]", " ")
    return pc.replace_substring_regex(one_line, r"^(\s*[=+\-@])", r"'\1")
