"""Event times from the journal's msgpack to Arrow. Making a Python number of each would slow sealing."""

import msgspec
import numpy as np
import pyarrow as pa

# From 4.3 s into a run, msgpack writes every time as this marker and eight bytes.
_WIDE_MARKER = 0xCF
_WIDE = np.dtype([("marker", "u1"), ("value", ">i8")])
# By a list's first byte.
_HEADER_BYTES = dict.fromkeys(range(0x90, 0xA0), 1) | {0xDC: 3, 0xDD: 5}
_DECODER = msgspec.msgpack.Decoder(list[int])


def about_how_many(packed: msgspec.Raw) -> int:
    return len(packed) // _WIDE.itemsize


def unpack_times(lists: list[msgspec.Raw], kind: pa.DataType, pool: pa.MemoryPool) -> pa.Array:
    views = [memoryview(packed) for packed in lists]
    if all(view[0] in _HEADER_BYTES for view in views):
        bodies = [view[_HEADER_BYTES[view[0]] :] for view in views]
        counts, rests = np.divmod([0, *map(len, bodies)], _WIDE.itemsize)
        if not rests.any():
            items = np.frombuffer(b"".join(bodies), _WIDE)
            values = items["value"].astype(np.int64)
            if (items["marker"] == _WIDE_MARKER).all() and (values >= 0).all():
                return pa.ListArray.from_arrays(counts.cumsum(dtype=np.int32), values, kind, pool)
    return pa.array([_DECODER.decode(view) for view in views], kind, memory_pool=pool)
