import gzip
import zlib
from functools import partial

import pytest
from wire.decoding import DONE, STOP, cut, decode, delta, outcome

STREAM = b"".join(delta(content=word) for word in ("one", "two", "three")) + STOP + DONE


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("deflate", partial(zlib.compress, wbits=-15))],
    ids=["gzip", "zlib", "raw"],
)
def test_a_body_damaged_at_any_byte_gives_one_result_however_it_is_cut(encoding, pack, status):
    packed = pack(STREAM)
    for at in range(len(packed)):
        body = packed[:at] + bytes([packed[at] ^ 0xFF]) + packed[at + 1 :]
        whole = outcome(decode(body, encoding=encoding, status=status))
        for size in (1, 7):
            assert outcome(decode(*cut(body, size), encoding=encoding, status=status)) == whole, (at, size)
