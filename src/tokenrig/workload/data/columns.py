"""The names under which files keep each of our fields."""

from functools import lru_cache
from typing import Any

from tokenrig.plan.data import Data
from tokenrig.workload.data.cells import BadRow, shown
from tokenrig.workload.data.rows import Row, plain_name

_NAMES = {
    "prompt": "prompt prompts text texts text_input question instruction query article input",
    "system": "system system_prompt",
    "messages": "messages conversations conversation",
    "response": "response completion answer output highlights",
    "input_tokens": "input_tokens input_length input_len prompt_tokens prompt_len context_tokens request_tokens isl",
    "output_tokens": "output_tokens output_length output_len max_completion_tokens max_tokens completion_tokens "
    "generated_tokens response_tokens osl",
    "time": "timestamp time arrival_time timestamp_ms time_ms timestamp_s time_s",
    "conversation": "session_id conversation_id",
    "token_ids": "input_ids prompt_token_ids",
    "hash_ids": "hash_ids",
    "delay": "delay",
    "role": "role",
    "extra": "extra",
    "image": "image images",
    "audio": "audio audios",
    "video": "video videos",
}
ALIASES = {ours: [plain_name(name) for name in names.split()] for ours, names in _NAMES.items()}
INPUTS = ("prompt", "messages", "input_tokens", "token_ids", "image", "audio", "video")


def our_fields(row: Row, data: Data) -> dict[str, Any]:
    """The row's filled cells under our names. `model` is only read when mapped: a trace's models are rarely served."""
    fields = row.fields
    layout = _layout(tuple(fields), tuple(data.columns.items()))
    return {ours: cell for ours, theirs in layout if (cell := fields[theirs]) is not None and cell != ""}


def column_of(ours: str, row: Row, data: Data) -> str:
    """The row's own name for a field that `our_fields` found."""
    layout = _layout(tuple(row.fields), tuple(data.columns.items()))
    chosen = [theirs for field, theirs in layout if field == ours and row.fields[theirs] not in (None, "")][-1]
    return next(name for name in row.value if plain_name(name) == chosen)


def has_input(row: Row) -> bool:
    return any(alias in row.fields for ours in INPUTS for alias in ALIASES[ours])


def text_of(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    raise BadRow(f"{name} is {shown(value)}; write text")


@lru_cache(maxsize=64)
def _layout(names: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    """The best name for a field comes last, so that it wins."""
    mapped = {ours: [plain_name(theirs)] for ours, theirs in columns}
    taken = {aliases[0] for aliases in mapped.values()}
    # Naming the prompt's column rules out the other forms that a prompt can take.
    rivals = INPUTS if mapped.keys() & set(INPUTS) else ()
    free = {ours: [name for name in ALIASES[ours] if name not in taken] for ours in ALIASES if ours not in rivals}
    return [(ours, name) for ours, aliases in (free | mapped).items() for name in reversed(aliases) if name in names]
