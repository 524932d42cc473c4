"""The transports that UCX chose, from the tables that UCX_PROTO_INFO=y prints.

The line of lanes at UCX_LOG_LEVEL=info is no substitute: it names tcp while the payload goes over cma.
"""

import re
from collections.abc import Iterable
from typing import Literal

Traffic = Literal["read", "write", "active messages"]

_TITLES: dict[Traffic, re.Pattern[str]] = {
    "read": re.compile(r"remote memory read .*into host memory"),
    "write": re.compile(r"remote memory write .*from host memory"),
    "active messages": re.compile(r"active message .*from host memory"),
}
_SCOPE = re.compile(r"(\S+) cfg#\d+")
_RANGE = re.compile(r"(\d{1,20})([KMGT]?)(?:\.\.(?:(\d{1,20})([KMGT]?)|(inf)))?")
_LANE = re.compile(r"\b[a-z]\w*/[\w.:-]+")


def transports(log_text: str, traffic: Traffic, lengths: Iterable[int]) -> list[str]:
    """Such as ["cma/memory"]: what carries messages of these lengths to a peer. Empty if the log does not say."""
    lengths = set(lengths)
    found: set[str] = set()
    to_peer = wanted = False
    for line in log_text.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 1 and (scope := _SCOPE.search(cells[0][-100:])):
            to_peer, wanted = scope[1] != "self", False
        elif len(cells) == 1:
            wanted = wanted or (to_peer and bool(_TITLES[traffic].match(cells[0])))
        elif len(cells) == 3 and wanted and any(_covers(cells[0], length) for length in lengths):
            found.update(_LANE.findall(cells[2]))
    return sorted(found)


def _covers(cell: str, length: int) -> bool:
    if not (bounds := _RANGE.fullmatch(cell)):
        return False
    low = _bytes(bounds[1], bounds[2])
    return low <= length and (bool(bounds[5]) or length <= (_bytes(bounds[3], bounds[4]) if bounds[3] else low))


def _bytes(number: str, unit: str) -> int:
    return int(number) << 10 * " KMGT".index(unit or " ")
