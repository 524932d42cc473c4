"""Request records as Arrow batches, and the Parquet file that holds them."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import BinaryIO

import msgspec.inspect as types
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import NODEFAULT

from tokenrig.record.journal import PackedRecord
from tokenrig.record.model import RequestRecord
from tokenrig.record.packed import about_how_many, unpack_times

# A batch is also a row group, so these bound the memory of sealing and of summarising.
_BATCH_ROWS = 8192
_BATCH_EVENTS = 100_000
_SCALARS: dict[type, pa.DataType] = {
    types.IntType: pa.int64(),
    types.FloatType: pa.float64(),
    types.BoolType: pa.bool_(),
    types.StrType: pa.string(),
    types.LiteralType: pa.string(),
}
# Arrow's default allocator keeps tens of megabytes that it no longer needs.
_POOL = pa.system_memory_pool()


def _arrow_type(kind: types.Type) -> pa.DataType:
    if isinstance(kind, types.UnionType):
        (inner,) = (member for member in kind.types if not isinstance(member, types.NoneType))
        return _arrow_type(inner)
    if isinstance(kind, types.ListType):
        return pa.list_(pa.field("element", _arrow_type(kind.item_type)))
    return _SCALARS[type(kind)]


def _record_fields() -> dict[str, types.Field]:
    info = types.type_info(RequestRecord)
    assert isinstance(info, types.StructType)
    return {field.name: field for field in info.fields}


_FIELDS = _record_fields()
SCHEMA = pa.schema([(name, _arrow_type(field.type)) for name, field in _FIELDS.items()])


def batches_of(records: Iterable[PackedRecord], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    rows: list[PackedRecord] = []
    events = 0
    for record in records:
        rows.append(record)
        # Kept text counts as much as the events that would take the same room.
        text = len(record.request_body or "") + len(record.reply_text or "")
        events += about_how_many(record.event_ns) + text // 40
        if len(rows) >= _BATCH_ROWS or events >= _BATCH_EVENTS:
            yield _batch(rows, columns)
            rows, events = [], 0
    if rows:
        yield _batch(rows, columns)


def _batch(rows: list[PackedRecord], columns: Sequence[str]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([_column(name, rows) for name in columns], names=list(columns))


def _column(name: str, rows: list[PackedRecord]) -> pa.Array:
    values = list(map(attrgetter(name), rows))
    return unpack_times(values, SCHEMA.field(name).type, _POOL) if name == "event_ns" else _array(name, values)


def _array(name: str, values: list[object]) -> pa.Array:
    return pa.array(values, SCHEMA.field(name).type, memory_pool=_POOL)


def write_parquet(file: BinaryIO, batches: Iterable[pa.RecordBatch]) -> None:
    """No batch may span two stages: readers choose row groups by their stage."""
    rising = [name for name in SCHEMA.names if name.endswith("_ns") or name == "conversation"]
    paths = [f"{name}.list.element" if pa.types.is_list(SCHEMA.field(name).type) else name for name in rising]
    with pq.ParquetWriter(
        file,
        SCHEMA,
        compression="zstd",
        use_dictionary=[name for name in SCHEMA.names if name not in rising],
        column_encoding=dict.fromkeys(paths, "DELTA_BINARY_PACKED"),
        write_statistics=["stage"],
        memory_pool=_POOL,
    ) as writer:
        for batch in batches:
            writer.write_batch(batch)


def read_parquet(file: BinaryIO, stage: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file)
    stored = set(parquet.schema_arrow.names)
    for group in range(parquet.num_row_groups):
        stages = parquet.metadata.row_group(group).column(0).statistics
        if stages is None or stages.min != stages.max:
            raise ValueError("its row groups are not one stage each, as tokenrig writes them")
        if stages.min != stage:
            continue
        table = parquet.read_row_group(group, [name for name in columns if name in stored], use_threads=False)
        for batch in table.to_batches():
            arrays = [batch[name] if name in stored else _defaults(name, batch.num_rows) for name in columns]
            yield pa.RecordBatch.from_arrays(arrays, names=list(columns))


def _defaults(name: str, rows: int) -> pa.Array:
    """A column that the file lacks, because an older tokenrig wrote it."""
    field = _FIELDS[name]
    if field.required:
        raise ValueError(f"it has no column '{name}'")
    return _array(name, [field.default_factory() if field.default is NODEFAULT else field.default] * rows)
