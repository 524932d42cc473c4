"""AIPerf's workload flags as keys of a plan. Each key comes with the flag that set it, for errors."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.compat.aiperf.flags import DATA_FORMATS
from tokenrig.compat.plan_keys import SHAREGPT, without_nulls
from tokenrig.errors import TokenrigError

FlagKeys = dict[str, tuple[str, Any]]

DEFAULT_ISL = 550
_SHAREGPT = SHAREGPT | {"min_input_tokens": 4, "max_input_tokens": 1024, "max_total_tokens": 2048}
_LONGEST_ROW = 64 << 20
_LENGTH = r"(\d{1,9})(?:\|(\d{1,9}(?:\.\d+)?))?"
_PAIR = re.compile(rf"{_LENGTH},{_LENGTH}:(\d{{1,3}}(?:\.\d+)?)")


def workload_keys(flags: Namespace) -> FlagKeys:
    output = _normal(flags.osl, flags.osl_stddev)
    keys: FlagKeys = {}
    if flags.request_cancellation_rate:
        keys["workload.cancel_share"] = ("--request-cancellation-rate", flags.request_cancellation_rate / 100)
        keys["workload.cancel_after"] = ("--request-cancellation-delay", flags.request_cancellation_delay or None)
    if flags.input_file or flags.public_dataset:
        keys["workload.data"] = ("--input-file" if flags.input_file else "--public-dataset", _data(flags))
        keys["workload.output_tokens"] = ("--osl", output)
        return keys
    if flags.custom_dataset_type or flags.fixed_schedule:
        raise TokenrigError("--custom-dataset-type and --fixed-schedule describe a file; add --input-file")
    if flags.seq_dist:
        keys["workload.mix"] = ("--seq-dist", _length_pairs(flags.seq_dist))
    else:
        isl = DEFAULT_ISL if flags.isl is None else flags.isl
        keys["workload.input_tokens"] = ("--isl", _normal(isl, flags.isl_stddev))
        keys["workload.output_tokens"] = ("--osl", output)
    keys["workload.distinct_prompts"] = ("--num-dataset-entries", flags.num_dataset_entries)
    return keys | _prefix_keys(flags) | _turn_keys(flags)


def _normal(mean: float | None, deviation: float | None) -> Any:
    return {"distribution": "normal", "mean": mean, "std": deviation} if mean and deviation else mean


def _length_pairs(text: str) -> list[dict[str, Any]]:
    members = []
    for position, part in enumerate(text.replace(" ", "").strip(";").split(";"), 1):
        if not (match := _PAIR.fullmatch(part)):
            raise TokenrigError("--seq-dist: expected ISL,OSL:PERCENT;... such as '256,128:60;1024|50,512:40'")
        isl, isl_deviation, osl, osl_deviation, percent = match.groups("0")
        lengths = {
            "input_tokens": _normal(int(isl), float(isl_deviation)),
            "output_tokens": _normal(int(osl), float(osl_deviation)),
        }
        members.append({"name": f"pair{position}", "weight": float(percent), **lengths})
    if abs(sum(member["weight"] for member in members) - 100) > 0.01:
        raise TokenrigError("--seq-dist: the percentages must add up to 100; correct them")
    return members


def _prefix_keys(flags: Namespace) -> FlagKeys:
    if not (flags.num_prefix_prompts and flags.prefix_prompt_length):
        return {
            "workload.prefix_tokens": ("--shared-system-prompt-length", flags.shared_system_prompt_length),
            "workload.conversation_prefix_tokens": ("--user-context-prompt-length", flags.user_context_prompt_length),
        }
    if flags.shared_system_prompt_length or flags.user_context_prompt_length:
        raise TokenrigError("--num-prefix-prompts excludes a shared system prompt and a user context; remove one")
    return {
        "workload.prefix_tokens": ("--prefix-prompt-length", flags.prefix_prompt_length),
        "workload.prefix_groups": ("--num-prefix-prompts", flags.num_prefix_prompts),
    }


def _turn_keys(flags: Namespace) -> FlagKeys:
    turns = _normal(flags.conversation_turn_mean or 1, flags.conversation_turn_stddev)
    if turns == 1:
        return {}
    delay_s = ((ms or 0) / 1000 for ms in (flags.conversation_turn_delay_mean, flags.conversation_turn_delay_stddev))
    return {
        "workload.turns": ("--conversation-turn-mean", turns),
        "workload.think_time": ("--conversation-turn-delay-mean", _normal(*delay_s)),
    }


def _data(flags: Namespace) -> dict[str, Any]:
    if flags.input_file and flags.public_dataset:
        raise TokenrigError("--input-file and --public-dataset both name the data; give one")
    data: dict[str, Any] = {
        "path": flags.input_file,
        "format": DATA_FORMATS.get(flags.custom_dataset_type),
        "keep_output_tokens": bool(flags.input_file or not flags.osl),
        "block_tokens": flags.isl_block_size,
        "max_input_tokens": flags.synthesis_max_isl,
        "shuffle": flags.dataset_sampling_strategy in ("shuffle", "random") and not is_replay(flags),
    }
    if flags.public_dataset:
        data |= _SHAREGPT | {"min_output_tokens": None if flags.osl else 4}
    elif flags.fixed_schedule_start_offset is not None or flags.fixed_schedule_end_offset is not None:
        data |= _window(flags)
    return without_nulls(data)


def _window(flags: Namespace) -> dict[str, float | None]:
    """AIPerf's offsets are timestamps and include their end; ours count from the first request and do not."""
    first_ms = _first_row(flags.input_file).get("timestamp")
    if not isinstance(first_ms, int | float):
        raise TokenrigError("--fixed-schedule-start-offset and -end-offset need JSON Lines with timestamps")
    first_ms *= 1000 if flags.custom_dataset_type == "bailian_trace" else 1
    start, end = flags.fixed_schedule_start_offset, flags.fixed_schedule_end_offset
    return {
        "start": max(0, (start or 0) - first_ms) / 1000,
        "end": None if end is None else (end - first_ms) / 1000 + 1e-6,
    }


def is_replay(flags: Namespace) -> bool:
    if not flags.input_file or flags.no_fixed_schedule:
        return False
    if flags.fixed_schedule or flags.custom_dataset_type in ("burst_gpt_trace", "bailian_trace"):
        return True
    row = _first_row(flags.input_file)
    is_trace = flags.custom_dataset_type == "mooncake_trace" or "input_length" in row
    return is_trace and row.get("timestamp") is not None


def _first_row(name: str) -> dict[str, Any]:
    """Empty if there is none: the data loader says what is wrong with a file. A pipe is left unread for it."""
    try:
        if not Path(name).is_file():
            return {}
        with open(name, "rb") as file:
            line = next(filter(bytes.strip, iter(lambda: file.readline(_LONGEST_ROW), b"")), b"")
        return msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return {}
