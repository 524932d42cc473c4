"""A file of waivers is read and applied, or refused with a TokenrigError."""

from contextlib import suppress
from datetime import date
from pathlib import Path

from fuzzing import PLAIN
from fuzzing.material import texts
from tokenrig.errors import TokenrigError
from tokenrig.gate.waivers import read_waivers

PARSERS = ["gate/waivers.py"]
_CASES = [["chat", "perf/test_perf.py::test_e2e[aggr-tiny]"], ["a" * 240]]


def run(options, payload):
    path = Path("waives.txt")
    path.write_bytes(payload)
    with suppress(TokenrigError):
        waivers = read_waivers([path], "B200,sm100" if options[0] & 1 else None, date(2026, 1, 1))
        for names in _CASES:
            waivers.find(names)
        waivers.notes(_CASES, [])


def seeds():
    return (PLAIN + text for text in texts("SKIP|XFAIL|tokenrig:|full:", "gate/test_waivers.py"))
