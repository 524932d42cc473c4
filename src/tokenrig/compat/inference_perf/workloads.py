"""Each of inference-perf's data types as a plan's workload."""

import math
from collections.abc import Callable
from typing import TypeVar

from tokenrig.compat.inference_perf.config import Config
from tokenrig.compat.inference_perf.config_data import OtelReplay, Replay, VisionArena, WekaReplay
from tokenrig.compat.inference_perf.lengths import distribution
from tokenrig.compat.inference_perf.media import media_keys
from tokenrig.compat.plan_keys import SHAREGPT, Keys, filled
from tokenrig.errors import TokenrigError
from tokenrig.plan.values import MAX_SECONDS
from tokenrig.plan.workload import MAX_TURNS

T = TypeVar("T")

DEFAULT_OUTPUT_TOKENS = 30
_HUB_SETS: dict[str, Keys] = {
    "shareGPT": SHAREGPT,
    "cnn_dailymail": {"hub": "abisee/cnn_dailymail", "config": "3.0.0", "split": "train"},
}
_LOADER_OPTIONS = {"path": "hub", "name": "config", "split": "split", "revision": "revision", "data_files": "files"}


def workload_keys(config: Config, notes: list[str]) -> Keys:
    data = config.data
    if data.type not in _TYPES:
        raise TokenrigError(f"data.type: {data.type} is not supported; use conversation_replay or a recorded trace")
    translate, uses = _TYPES[data.type]
    for key in type(data).model_fields:
        if key not in ("type", "use_chat_template", data.type, *uses) and getattr(data, key):
            notes.append(f"data.{key}: has no effect on the type {data.type}")
    return translate(config, notes)


def _needed(config: Config, key: str, value: T | None) -> T:
    if not value:
        raise TokenrigError(f"data.{key}: is missing; the type {config.data.type} needs it")
    return value


def _mock(config: Config, notes: list[str]) -> Keys:
    return {"input_tokens": 5, "output_tokens": DEFAULT_OUTPUT_TOKENS}


def _drawn(config: Config, notes: list[str]) -> Keys:
    data = config.data
    if data.trace and data.type == "random":
        return {"data": {"path": data.trace.file, "format": "azure", "skip_bad_rows": True}}
    keys: Keys = {}
    media = media_keys(data.multimodal, None, notes) if data.type == "synthetic" else {}
    for side in ("input", "output"):
        dist = _needed(config, f"{side}_distribution", getattr(data, f"{side}_distribution"))
        keys[f"{side}_tokens"] = distribution(dist, from_min=not media)
    if data.type == "synthetic" and data.corpus_file_path:
        keys["text_file"] = data.corpus_file_path
    elif data.type == "synthetic":
        notes.append("data.type: synthetic prompts are random words; give data.corpus_file_path for slices of a text")
    return keys | media


def _shared_prefix(config: Config, notes: list[str]) -> Keys:
    block = _needed(config, "shared_prefix", config.data.shared_prefix)
    users = block.num_groups * block.num_prompts_per_group
    keys: Keys = {"distinct_prompts": users}
    if prefix := distribution(block.system_prompt_len, 0):
        keys = {"prefix_tokens": prefix, "prefix_groups": block.num_groups}
        keys["prompts_per_group"] = block.num_prompts_per_group
    keys["input_tokens"] = distribution(block.question_distribution or block.question_len) or 1
    keys["output_tokens"] = distribution(block.output_distribution or block.output_len)
    if block.enable_multi_turn_chat and (turns := _turns_of_each(config, users)) > 1:
        keys["turns"] = turns
        notes.append(
            f"enable_multi_turn_chat: a user has {turns} turns, as in the largest stage, and the prefix is not "
            "repeated inside later turns"
        )
    return keys | media_keys(config.data.multimodal, block.multimodal, notes)


def _conversations(config: Config, notes: list[str]) -> Keys:
    block = _needed(config, "conversation_replay", config.data.conversation_replay)
    keys = {
        "prefix_tokens": block.shared_system_prompt_len,
        "conversation_prefix_tokens": distribution(block.dynamic_system_prompt_len or 0, 0),
        "input_tokens": distribution(block.input_tokens_per_turn or 512),
        "output_tokens": distribution(block.output_tokens_per_turn or 256),
    }
    most = _turns_of_each(config, block.num_conversations)
    if (turns := distribution(block.turns_per_conversation or min(10, most), most=most)) != 1:
        notes.append(
            "conversation_replay: conversations run to their end, rather than taking turns; each has at most "
            f"{most} turns, its share of the largest stage, so a smaller stage has fewer conversations"
        )
        keys["turns"] = turns
        keys["think_time"] = distribution(block.tool_call_latency_sec or 0, 0, MAX_SECONDS)
        keys["max_context"] = block.max_model_len and block.max_model_len - 200
    return filled(keys)


def _turns_of_each(config: Config, users: int) -> int:
    """inference-perf deals a stage's requests out among the users in turn."""
    load = config.load
    sizes = [stage.num_requests or (stage.rate or 0) * (stage.duration or 0) for stage in load.stages]
    largest = load.sweep.num_requests if load.sweep else max(sizes, default=1)
    return max(1, math.ceil(min(largest / users, MAX_TURNS)))


def _rows(config: Config, notes: list[str]) -> Keys:
    data = config.data
    source = {"path": data.path} if data.path else _needed(config, "path", _HUB_SETS.get(data.type))
    keys: Keys = source | {"skip_bad_rows": True}
    if config.api.type != "completion":
        notes.append(f"data.type: a {data.type} chat is sent up to its last question, without the recorded answer")
        return {"data": keys | {"turns": "recorded"}, "output_tokens": DEFAULT_OUTPUT_TOKENS}
    for side in ("input", "output"):
        if dist := getattr(data, f"{side}_distribution"):
            keys |= {f"min_{side}_tokens": max(dist.min, 1), f"max_{side}_tokens": dist.max}
    return {"data": keys | {"turns": "recorded" if data.type == "infinity_instruct" else "first"}}


def _vision_arena(config: Config, notes: list[str]) -> Keys:
    block = config.data.visionarena or VisionArena()
    notes.append("visionarena: every image of a row is sent, before its first question")
    choice = {"files": block.hf_data_files} if block.hf_data_files else {"split": block.hf_split}
    data = {"hub": block.hf_dataset_name, **choice, "limit": block.num_rows, "turns": "first", "skip_bad_rows": True}
    return {"data": data, "output_tokens": DEFAULT_OUTPUT_TOKENS}


def _otel(config: Config, notes: list[str]) -> Keys:
    block: OtelReplay = _needed(config, "otel_trace_replay", config.data.otel_trace_replay)
    keys = _traces(block, notes) | {"format": "otel", "max_pause": block.max_wait_ms / 1000}
    keys |= {"live_replies": False} if block.disable_output_substitution else {}
    keys |= {} if block.include_errors else {"include_errors": False}
    return {"data": keys | ({"tool_choice": "recorded"} if block.tool_choice_mode == "force_recorded" else {})}


def _weka(config: Config, notes: list[str]) -> Keys:
    block: WekaReplay = _needed(config, "weka_trace_replay", config.data.weka_trace_replay)
    cap = block.trace_idle_gap_cap_seconds if block.trace_idle_gap_cap_seconds > 0 else math.inf
    pause = 0 if block.ignore_trace_delays else min(block.max_wait_ms / 1000, cap)
    keys = _traces(block, notes) | {"format": "weka", "max_pause": pause}
    return {"data": keys | ({"limit": block.num_dataset_entries} if block.hf_dataset_path else {})}


def _traces(block: Replay, notes: list[str]) -> Keys:
    keys: Keys = {"path": block.trace_files or block.trace_directory}
    if isinstance(hub := block.hf_dataset_path, dict) and hub:
        keys = {ours: hub[theirs] for theirs, ours in _LOADER_OPTIONS.items() if theirs in hub}
        if hub.keys() - _LOADER_OPTIONS.keys():
            notes.append(f"hf_dataset_path: only {', '.join(_LOADER_OPTIONS)} have an effect; a key goes in HF_TOKEN")
    elif hub:
        keys = {"hub": hub}
    mapping = None if block.use_static_model else block.model_mapping
    if not block.use_static_model:
        notes.append("use_static_model: calls that model_mapping does not name go to server.model_name")
    more = {"filter": block.filter, "model_map": mapping, "skip_bad_rows": block.skip_invalid_files}
    return keys | filled(more)


_DISTS = ("input_distribution", "output_distribution")
# With the keys of `data` that each type reads, beside the block of its own name.
_TYPES: dict[str, tuple[Callable[[Config, list[str]], Keys], tuple[str, ...]]] = {
    "mock": (_mock, ()),
    "random": (_drawn, (*_DISTS, "trace")),
    "synthetic": (_drawn, (*_DISTS, "corpus_file_path", "multimodal")),
    "shared_prefix": (_shared_prefix, ("multimodal",)),
    "conversation_replay": (_conversations, ()),
    **dict.fromkeys((*_HUB_SETS, "infinity_instruct", "billsum_conversations"), (_rows, (*_DISTS, "path"))),
    "visionarena": (_vision_arena, ()),
    "otel_trace_replay": (_otel, ()),
    "weka_trace_replay": (_weka, ()),
}
