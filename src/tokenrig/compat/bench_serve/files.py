"""Data files, read by the clients' own rules."""

import csv
import math
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

from tokenrig.compat.common import warn
from tokenrig.compat.plan_keys import SHAREGPT, SHAREGPT_FILE
from tokenrig.errors import TokenrigError
from tokenrig.plan.data import Data
from tokenrig.workload.data.files import data_files
from tokenrig.workload.data.json_rows import json_values

T = TypeVar("T")
_WRONG_SHAPE = (LookupError, TypeError, ValueError, OverflowError)


@contextmanager
def _opened(path: str) -> Iterator[IO[str]]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", newline="") as file:
            yield file
    except (OSError, UnicodeError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TokenrigError(f"cannot read {path} ({cause}); check --dataset-path") from None


def _read(path: str, pick: Callable[[Any], T], needs: str) -> Iterator[T]:
    with _opened(path) as file:
        for row in json_values(file, path):
            if row.problem:
                raise TokenrigError(f"{row.place}: {row.problem}")
            try:
                yield pick(row.value)
            except _WRONG_SHAPE:
                raise TokenrigError(f"{row.place}: expected {needs}; correct it, or check --dataset-name") from None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def sharegpt(path: str) -> Iterator[tuple[str, str]]:
    def pick(row: Any) -> tuple[str, str] | None:
        turns = row.get("conversations") or []
        return (_text(turns[0]["value"]), _text(turns[1]["value"])) if len(turns) > 1 else None

    return filter(None, _read(path, pick, "conversations whose turns each have a value"))


def download_sharegpt(folder: str | None) -> str:
    if not folder:
        raise TokenrigError("--dataset-name random cuts ShareGPT text; add --dataset-path, or --random-ids")
    for path in (folder, os.path.join(folder, SHAREGPT_FILE)):
        if os.path.isfile(path):
            return path
    return str(next(data_files(Data.model_validate(SHAREGPT), warn))[1])


def custom(path: str, output_tokens: int) -> Iterator[dict[str, Any]]:
    def pick(row: Any) -> dict[str, Any]:
        output = int(row["output_tokens"]) if output_tokens == -1 else output_tokens
        return {"prompt": _text(row["prompt"]), "output_length": output}

    return _read(path, pick, "a prompt and output_tokens" if output_tokens == -1 else "a prompt")


def trtllm_custom(path: str) -> Iterator[dict[str, Any]]:
    def pick(row: Any) -> dict[str, Any]:
        request = row["input"]
        return {"prompt": _text(request["messages"][1]["content"]), "output_length": int(request["max_tokens"])}

    return _read(path, pick, "input.messages with a system and a user message, and input.max_tokens")


def timed_trace(path: str, args: Namespace) -> Iterator[dict[str, Any]]:
    def pick(row: Any) -> dict[str, Any]:
        length = int(row[args.timed_trace_label_input_length])
        blocks = math.ceil(length / args.timed_trace_chunk_hash_size)
        return {
            "timestamp": float(row[args.timed_trace_label_timestamp]) * args.timed_trace_sec_multiplier,
            "input_length": length,
            "output_length": int(row[args.timed_trace_label_output_length]),
            "hash_ids": list(map(int, row.get(args.timed_trace_label_hash_ids, [])[:blocks])),
        }

    return _read(path, pick, "a time, lengths and hash ids, under the names of the --timed-trace-label flags")


def burstgpt(path: str) -> Iterator[dict[str, Any]]:
    with _opened(path) as file:
        rows = csv.DictReader(file)
        for row in rows:
            try:
                lengths = {"input_length": int(row["Request tokens"]), "output_length": int(row["Response tokens"])}
                if row["Model"] == "GPT-4" and min(lengths.values()) > 0:
                    yield lengths
            except _WRONG_SHAPE:
                raise TokenrigError(
                    f"{path}, line {rows.line_num}: expected Model, Request tokens and Response tokens; correct it"
                ) from None
