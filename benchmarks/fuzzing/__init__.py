"""The parts of fuzz.py.

A target is a module with `run(options, payload)`, `seeds()`, and `PARSERS`, the modules to instrument.
An input is OPTION_BYTES that choose settings, and then the payload.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OPTION_BYTES = 4
PLAIN = bytes(OPTION_BYTES)

# This checkout is fuzzed, whichever is installed, and its tests lend their helpers.
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]
