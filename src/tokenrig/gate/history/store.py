"""Reading and adding records. Nothing is ever changed or removed, so histories merge as sets."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.errors import TokenrigError
from tokenrig.gate.history import database
from tokenrig.gate.history.records import CaseKey, Record, decode, encode
from tokenrig.gate.history.series import Series

_MOST_DIFFERENCES = 4


class History:
    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path = path
        self._connection = connection

    @classmethod
    @contextmanager
    def open(cls, path: Path | str, create: bool = False) -> Iterator["History"]:
        """`create` is for writers. An open history holds no lock."""
        with closing(database.connect(Path(path), create)) as connection:
            yield cls(Path(path), connection)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """All that is added inside is stored, or none of it, and no other writer comes between."""
        with database.explained(self.path), database.transaction(self._connection, write=True):
            yield

    def add(self, *records: Record) -> int:
        """Stores all or none, and returns how many were new."""
        with self.writing():
            return sum(map(self._insert, records))

    def series(self, key: CaseKey) -> Series:
        rows = self._column("SELECT body FROM records WHERE series = ?", key.id)
        try:
            return Series.of(key, map(decode, rows))
        except (ValueError, TypeError) as error:
            raise database.damaged(self.path, error) from None

    def all_series(self, pattern: str = "*") -> Iterator[Series]:
        keys = self._keys(self._column("SELECT key FROM series ORDER BY name, id"))
        return (self.series(key) for key in sorted(keys, key=_order) if key.matches(pattern))

    def near_misses(self, key: CaseKey) -> list[str]:
        """How each other series of this name differs from `key`, nearest first."""
        others = self._keys(self._column("SELECT key FROM series WHERE name = ? AND id != ?", key.name, key.id))
        differences = sorted((_differences(other, key) for other in others), key=lambda found: (len(found), found))
        return ["; ".join(found[:_MOST_DIFFERENCES]) for found in differences]

    def _insert(self, record: Record) -> bool:
        try:
            record = decode(encode(record))
        except ValueError as error:
            raise TokenrigError(f"cannot record {record.key.label} in {self.path}: {error}") from None
        body, key = encode(record), record.key
        if stored := self._column("SELECT body FROM records WHERE id = ?", record.id):
            if stored != [body]:
                raise conflict(record)
            return False
        series = (key.id, key.name, msgspec.json.encode(key).decode())
        self._connection.execute("INSERT OR IGNORE INTO series VALUES (?, ?, ?)", series)
        self._connection.execute("INSERT INTO records VALUES (?, ?, ?)", (record.id, key.id, body))
        return True

    def _column(self, query: str, *parameters: str) -> list[str]:
        with database.explained(self.path):
            return [value for (value,) in self._connection.execute(query, parameters)]

    def _keys(self, rows: Iterable[str]) -> list[CaseKey]:
        try:
            return [msgspec.json.decode(row, type=CaseKey) for row in rows]
        except (msgspec.DecodeError, TypeError) as error:
            raise database.damaged(self.path, error) from None


def conflict(record: Record) -> TokenrigError:
    return TokenrigError(
        f"two different records have the id {record.id} ({record.key.label}); nothing was added: remove the edited one"
    )


def _order(key: CaseKey) -> tuple[Any, ...]:
    load = [(name, value if isinstance(value, int | float) else 0) for name, value in sorted(key.load.items())]
    return key.name, key.simulated, key.hardware, key.model, load


def _differences(stored: CaseKey, wanted: CaseKey) -> list[str]:
    there, here = (dict(_flat(msgspec.structs.asdict(key))) for key in (stored, wanted))
    return [
        f"{name} is {there.get(name, 'unset')[:80]} in the history, {here.get(name, 'unset')[:80]} now"
        for name in there | here
        if there.get(name) != here.get(name)
    ]


def _flat(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict) and (value or not prefix):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False)
