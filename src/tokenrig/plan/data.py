"""A data file, a trace or a data set on the Hugging Face hub."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenrig.plan.row_filter import RowFilter
from tokenrig.plan.values import Count, Pause, Seconds, Section, Tokens, one_or_many

HUB_SCHEME = "hf://"

FormatName = Literal[
    "sharegpt",
    "messages",
    "batch",
    "single_turn",
    "multi_turn",
    "random_pool",
    "mooncake",
    "bailian",
    "trtllm",
    "azure",
    "burstgpt",
    "otel",
    "weka",
    "table",
    "text",
]
Column = Literal[
    "prompt", "system", "messages", "response", "input_tokens", "output_tokens", "time", "conversation", "model"
]
_Name = Annotated[str, Field(min_length=1, max_length=4096)]


def _names(value: Any) -> Any:
    return value and [str(name) if hasattr(name, "__fspath__") else name for name in one_or_many(value)]


_Names = Annotated[list[_Name], Field(min_length=1), BeforeValidator(_names)]


class Data(Section):
    path: _Names | None = None
    hub: _Name | None = None
    files: _Names | None = None
    config: _Name | None = None
    split: _Name | None = None
    revision: _Name | None = None

    format: FormatName | None = None
    columns: dict[Column, _Name] = {}
    time_unit: Literal["ns", "us", "ms", "s", "min", "h", "d"] | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    block_tokens: Tokens | None = None
    skip_bad_rows: bool = False

    start: Pause = 0.0
    end: Seconds | None = None
    limit: Count | None = None
    shuffle: bool = False
    min_input_tokens: Tokens | None = None
    max_input_tokens: Tokens | None = None
    min_output_tokens: Tokens | None = None
    max_output_tokens: Tokens | None = None
    max_total_tokens: Tokens | None = None
    turns: Literal["all", "first", "recorded"] | None = None
    max_pause: Pause | None = None
    keep_output_tokens: bool = False

    filter: RowFilter | None = None
    live_replies: bool = True
    include_errors: bool = True
    tool_choice: Literal["auto", "recorded"] = "auto"
    model_map: dict[_Name, _Name] = {}

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        if isinstance(value, str | list) or hasattr(value, "__fspath__"):
            value = {"path": value}
        path = value.get("path") if isinstance(value, dict) else None
        if isinstance(path, list) and len(path) == 1:
            path = path[0]
        if isinstance(path, str) and path.startswith(HUB_SCHEME):
            name = path.removeprefix(HUB_SCHEME).removeprefix("datasets/")
            return {key: item for key, item in value.items() if key != "path"} | {"hub": name}
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.path) == bool(self.hub):
            raise ValueError("give either path (files or a folder) or hub (a Hugging Face data set)")
        if self.path and (self.files or self.config or self.split or self.revision):
            raise ValueError("files, config, split and revision choose from a hub data set; remove them, or use hub")
        if self.end is not None and self.end <= self.start:
            raise ValueError("end must be later than start; both count from the trace's first request")
        for side in ("input", "output"):
            low, high = getattr(self, f"min_{side}_tokens"), getattr(self, f"max_{side}_tokens")
            if low and high and low > high:
                raise ValueError(f"min_{side}_tokens is above max_{side}_tokens; swap them")
        return self
