"""Rows from CSV and its kin. The header is the first line with a column that we know."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenrig.errors import TokenrigError
from tokenrig.plan.data import Data
from tokenrig.workload.data.cells import shown
from tokenrig.workload.data.columns import ALIASES, INPUTS
from tokenrig.workload.data.lines import MAX_ROW_CHARACTERS, NOT_TEXT, TOO_LONG, undecodable
from tokenrig.workload.data.rows import Row, plain_name

MOST_TITLE_LINES = 30
_DELIMITERS = ",;\t|"
_FENCE = "```"  # ends a table that was copied from Markdown
_TOTALS = re.compile(r" *(grand )?totals?:? *", re.IGNORECASE)
_BARE_AZURE = re.compile(r'"?\d{4}-\d\d-\d\d[ T][\d:.+Z-]+"?([,;\t]) *\d+\1 *\d+\s*')


class Header(NamedTuple):
    line: int  # 0 if the file has none
    delimiter: str
    names: list[str]


def find_header(head: str, name: str, data: Data, must_be_table: bool) -> Header | None:
    lines = [line[:20_000] for line in re.split(r"\r\n|\r|\n", head, maxsplit=MOST_TITLE_LINES)[:MOST_TITLE_LINES]]
    if bare := _BARE_AZURE.fullmatch(lines[0]):
        return Header(0, bare[1], ["TIMESTAMP", "ContextTokens", "GeneratedTokens"])
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t ]*', lines[0], re.IGNORECASE)
    delimiters = declared[1] if declared and declared[1] not in '" ' else _DELIMITERS
    mapped = {plain_name(theirs) for theirs in data.columns.values()}
    inputs = mapped | {alias for ours in INPUTS for alias in ALIASES[ours]}
    known = inputs.union(*ALIASES.values())
    found = None
    for number, line in enumerate(lines, 1):
        if found and not (len(found.names) == 1 and number <= found.line + 3):
            break
        splits = [Header(number, mark, next(csv.reader([line], delimiter=mark), [])) for mark in delimiters]
        header = max(splits, key=lambda split: len(known.intersection(map(plain_name, split.names))))
        names = set(map(plain_name, header.names))
        # One known word may be a title, or in a text file part of a prompt.
        enough = len(names & known) > 1 or (not found and (must_be_table or declared or "\t" in line))
        if names & inputs and enough:
            found = header
    if found or not must_be_table or not head.strip():
        return found
    raise TokenrigError(
        f"{name}: no header names {' or '.join(data.columns.values()) or 'a column such as prompt or input_tokens'} "
        f"(it starts {shown(head.lstrip().splitlines()[0])}); name the column, as in "
        "data.columns: {prompt: NAME}, or set data.format to text for a prompt on each line"
    )


def table_rows(lines: Iterator[tuple[int, str]], header: Header, name: str) -> Iterator[Row]:
    names, width = header.names, len(header.names)
    used = [plain_name(column) for column in names if plain_name(column)]
    if len(set(used)) < len(used):
        twice = next(column for column in used if used.count(column) > 1)
        raise TokenrigError(f"{name}, line {header.line}: two columns are named {shown(twice)}; rename one")
    start, size = header.line + 1, 0

    def body() -> Iterator[str]:
        nonlocal size
        for number, line in lines:
            if number > header.line:
                if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                    raise TokenrigError(f"{name}, line {start}: {TOO_LONG}")
                yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    padded = any(column.startswith(" ") for column in names)
    reader = csv.reader(body(), delimiter=header.delimiter, strict=True, skipinitialspace=padded)
    while True:
        start, size = header.line + reader.line_num + 1, 0
        place = f"{name}, line {start}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Not a row that can be skipped: an open quote may have swallowed any number of others.
            raise TokenrigError(f'{place}: a quote is misplaced ({error}); inside a cell, write " as ""') from None
        whole = "".join(cells)
        if not whole.strip() or cells == names or cells == [_FENCE]:
            continue
        if width > 1 and _TOTALS.fullmatch(cells[0]) and not any(map(str.isalpha, "".join(cells[1:]))):
            yield Row({}, place, "looks like a spreadsheet's row of totals; remove it")
        elif "".join(cells[width:]).strip():
            problem = (
                f"has {len(cells)} cells for {width} columns; put quotes round one that holds {header.delimiter!r}"
            )
            yield Row({}, place, problem)
        else:
            cells += [""] * (width - len(cells))
            yield Row(dict(zip(names, cells, strict=False)), place, NOT_TEXT if undecodable(whole) else None)
