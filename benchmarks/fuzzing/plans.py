"""A plan, a suite or another tool's config is read, or refused with a TokenrigError."""

import json
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fuzzing import PLAIN, ROOT
from fuzzing.material import in_tests, texts
from tokenrig.cli.foreign import FORMATS, format_of
from tokenrig.errors import TokenrigError
from tokenrig.plan.suite import read_suite

PARSERS = ["plan/*.py", "compat/trtllm/*.py", "compat/inference_perf/config*.py", "compat/inference_perf/translate*.py"]
_TESTS = ("plan/test_*.py", "compat/trtllm/test_*.py", "compat/inference_perf/test_config.py")
_PLAN = {"target": {"url": "http://127.0.0.1:1"}, "load": {"concurrency": 1}}
_CONFIG = {"server": {"base_url": "http://127.0.0.1:1"}, "load": {"stages": [{"rate": 2, "duration": 5}]}}

for each in FORMATS:
    import_module(each.converter)


def run(options, payload):
    path = Path("input.yaml")
    path.write_bytes(payload)
    with suppress(TokenrigError):
        if found := format_of(path):
            found.to_print(path)
        else:
            for case in read_suite(path).cases:
                case.plan.model_dump_json()


def seeds():
    yield from (PLAIN + text for text in texts(r"(?m)^\w+:\s.*\n", *_TESTS))
    yield from (PLAIN + file.read_bytes() for file in ROOT.glob("src/tokenrig/plan/presets/*.yaml"))
    for value in in_tests(*_TESTS):
        if isinstance(value, dict):
            with suppress(TypeError):
                if value.keys() & {"target", "workload", "load", "deployment", "checks"}:
                    yield PLAIN + json.dumps(_PLAN | value).encode()
                if value.keys() & {"api", "data", "server", "load", "tokenizer", "metrics"}:
                    yield PLAIN + json.dumps(_CONFIG | value).encode()
                if "type" in value:
                    yield PLAIN + json.dumps(_CONFIG | {"data": value}).encode()
