"""Reading a table of series, day and value, for a backtest."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenrig.errors import TokenrigError
from tokenrig.plan.data import Data
from tokenrig.workload.data.cells import SECONDS_PER, BadRow, Cells, shown
from tokenrig.workload.data.containers import read_rows
from tokenrig.workload.data.rows import Reading

MOST_ROWS = 1_000_000
# The table reader finds its header by the columns that a plan maps; what they are mapped to does not matter here.
_DATA = Data.model_construct(columns={"prompt": "value", "input_tokens": "day", "output_tokens": "series"})
_EXPECTED = "expected a history file, or a CSV with the header series,day,value"


class _Entry(NamedTuple):
    place: str
    series: str
    day: str
    value: str


def read_days(path: Path) -> dict[str, list[list[float]]]:
    """For each series its days, oldest first, and for each day its values in the order of the file."""
    cells = Cells(_DATA)
    entries = _entries(path, cells)
    values = _read_column(entries, "value", lambda text: _positive(cells, text), "write it as 1234.5 or 1234")
    days = _read_column(entries, "day", lambda text: _day(cells, text), "write it as 2024-01-31")
    series: dict[str, dict[float, list[float]]] = {}
    for entry in entries:
        series.setdefault(entry.series, {}).setdefault(days[entry.day], []).append(values[entry.value])
    return {name: [by_day[day] for day in sorted(by_day)] for name, by_day in series.items()}


def _entries(path: Path, cells: Cells) -> list[_Entry]:
    entries: list[_Entry] = []
    try:
        for row in read_rows(str(path), Reading(_DATA, path, cells, lambda *_: None)):
            if row.problem:
                raise TokenrigError(f"{row.place}: {row.problem}")
            if not row.has("series", "day", "value"):
                raise TokenrigError(f"{path}: {_EXPECTED}")
            if len(entries) == MOST_ROWS:
                raise TokenrigError(f"{path}: has more than {MOST_ROWS:,} rows; split it by series")
            texts = {name: str("" if (cell := row.get(name)) is None else cell).strip() for name in _Entry._fields[1:]}
            if empty := [name for name, text in texts.items() if not text]:
                raise TokenrigError(f"{row.place}: {empty[0]} is empty; fill it in, or remove the row")
            entries.append(_Entry(row.place, **texts))
    except TokenrigError as error:
        if "data.columns" in str(error):
            raise TokenrigError(f"{path}: {_EXPECTED}") from None
        raise
    if not entries:
        raise TokenrigError(f"{path}: has no rows; {_EXPECTED}")
    return entries


def _read_column(entries: list[_Entry], name: str, read: Callable[[str], float], advice: str) -> dict[str, float]:
    """Each distinct text as a number. It is read twice, since a late cell may settle how to read an early one."""
    places = {getattr(entry, name): entry.place for entry in reversed(entries)}
    texts = list(dict.fromkeys(getattr(entry, name) for entry in entries))
    for text in texts:
        with suppress(BadRow):
            read(text)
    numbers = {}
    for text in texts:
        try:
            numbers[text] = read(text)
        except BadRow as problem:
            cause, plan_key, _ = str(problem).partition("; set data.")
            raise TokenrigError(f"{places[text]}: {cause}{f'; {advice}' if plan_key else ''}") from None
    return numbers


def _positive(cells: Cells, text: str) -> float:
    if (number := cells.number(text, "value")) <= 0:
        raise BadRow(f"value is {shown(text)}; write a number over zero, or remove the row")
    return number


def _day(cells: Cells, text: str) -> float:
    """A bare number stands for itself, and a time of day is dropped."""
    return (cells.time(text, "day", "d") or 0) // SECONDS_PER["d"]
