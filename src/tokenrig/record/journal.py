"""A stage's records while it runs: frames of a 4-byte length and a msgpack list, appended as requests end."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokenrig.record.model import RequestRecord

_LENGTH_BYTES = 4


class PackedRecord(RequestRecord):
    """A record whose event times are still msgpack."""

    event_ns: msgspec.Raw = msgspec.Raw(msgspec.msgpack.encode([]))  # type: ignore[assignment]


_DECODER = msgspec.msgpack.Decoder(list[PackedRecord])


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0  # of its whole frames

    def append(self, records: list[RequestRecord]) -> None:
        body = msgspec.msgpack.encode(records)
        with self._path.open("ab") as file:
            if file.tell() > self._size:  # a write failed midway, and no frame may follow half of one
                file.truncate(self._size)
            file.write(len(body).to_bytes(_LENGTH_BYTES, "little") + body)
        self._size += _LENGTH_BYTES + len(body)


def read_journal(file: BinaryIO) -> Iterator[PackedRecord]:
    """The records of every whole frame. A kill or a full disk can leave the last frame torn."""
    left = os.fstat(file.fileno()).st_size
    while left >= _LENGTH_BYTES:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        left -= _LENGTH_BYTES + length
        if left < 0:
            return
        if length:  # a power cut can leave a tail of zeros
            yield from _DECODER.decode(file.read(length))
