"""A data file is read, and each of its conversations built, or it is refused with a TokenrigError."""

import gzip
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import get_args

from data.test_agent_traces import survey
from data.test_formats import ASK, SHAREGPT, parquet
from support.data_files import opened, sent

from fuzzing import PLAIN
from fuzzing.material import in_tests, texts
from tokenrig.errors import TokenrigError
from tokenrig.plan.data import FormatName
from tokenrig.workload.data import loading  # noqa: F401  (loaded now, so that it is instrumented)

PARSERS = ["workload/data/*.py"]
_NAMES = ["data", "data.json", "data.jsonl", "data.csv"]
_FORMATS = dict(enumerate(get_args(FormatName), 1))
_KEYS = [
    {},
    {"turns": "first"},
    {"turns": "recorded"},
    {"shuffle": True},
    {"max_pause": 1, "start": 1, "end": 60},
    {"time_unit": "ns", "decimal": ",", "date_order": "dmy"},
    {"live_replies": False, "include_errors": False, "tool_choice": "recorded"},
    {"block_tokens": 1, "max_total_tokens": 100},
]
_MOST_TOKENS_WRITTEN = 20_000
_CALL = {"t": 0, "type": "n", "model": "m", "in": 128, "out": 5, "hash_ids": [1, 2], "api_time": 1, "think_time": 1}
_HELPER = {"t": 2, "type": "subagent", "agent_id": "a", "duration_ms": 9, "requests": [_CALL | {"t": 2}]}


def run(options, payload):
    keys = _KEYS[options[1] % len(_KEYS)] | {"format": _FORMATS.get(options[2]), "skip_bad_rows": bool(options[0] & 4)}
    context = {"api": "completions" if options[0] & 8 else "chat"} | ({"tokenizer": None} if options[0] & 16 else {})
    content = gzip.compress(payload) if options[0] & 32 else payload
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder, suppress(TokenrigError):
        data = opened(Path(folder), content, _NAMES[options[0] & 3], context=context, **keys)
        if sum(call.input_tokens or 0 for call in data.calls) <= _MOST_TOKENS_WRITTEN:
            for call in data.calls:
                if all(earlier < 9 for earlier in call.after):  # the replies that `sent` has
                    json.dumps(sent(call), allow_nan=False)


def seeds():
    rows = [*SHAREGPT, {"trace_id": "t", "spans": survey()}, {"messages": ASK, "output_tokens": 7}]
    rows.append({"id": "w", "block_size": 64, "models": ["m"], "requests": [_CALL, _HELPER, _CALL | {"t": 5}]})
    for row in rows:
        line = json.dumps(row).encode() + b"\n"
        for content in (line, json.dumps([row], indent=1).encode(), gzip.compress(line, mtime=0), parquet([row])):
            yield PLAIN + content
    for value in in_tests("data/test_*.py"):
        if isinstance(value, dict):
            with suppress(TypeError):
                yield PLAIN + (json.dumps(value).encode() + b"\n") * 2
        elif isinstance(value, bytes):
            yield PLAIN + value
    yield from (PLAIN + table for table in texts(r"\A[\w ]+[,;\t].*\n", "data/test_*.py"))
