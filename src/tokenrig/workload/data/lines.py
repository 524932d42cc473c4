"""Lines of a bounded length."""

import re
from collections.abc import Iterator
from typing import IO

from tokenrig.errors import TokenrigError

MAX_ROW_CHARACTERS = 64 << 20
TOO_LONG = f"is longer than the limit of {MAX_ROW_CHARACTERS >> 20} MiB for a row; split it, or check its quotes"
NOT_TEXT = "holds bytes that are not UTF-8, or half of a surrogate pair; mend it, and save the file as UTF-8"
_SURROGATE = re.compile("[\ud800-\udfff]")


def numbered_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise TokenrigError(f"{name}, line {number}: {TOO_LONG}")
        # Joining files leaves their byte order marks inside, and DOS ends a file with Ctrl-Z.
        yield number, "\n" if line == "\x1a" else line.lstrip("\ufeff") or "\n"


def undecodable(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None
