"""What to send."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic_core.core_schema import SerializationInfo

from tokenrig.plan.checks import share_or_percent
from tokenrig.plan.data import Data
from tokenrig.plan.distribution import MAX_CHOICES, MAX_WEIGHT, MIN_WEIGHT, Distribution, Times, TokenCounts, Within
from tokenrig.plan.media import Audio, Images, Video
from tokenrig.plan.presets import PRESETS, PresetName, preset_keys
from tokenrig.plan.values import MAX_TOKENS, Count, Section, Tokens, Whole, not_a_switch

MAX_TURNS = 1000
MAX_DOCUMENTS = 10_000
MAX_MEMBERS = 100


def _weighted_names(value: Any) -> Any:
    """Read "a=3,b=1", "a,b" or a list of names."""
    if isinstance(value, str):
        value = value.split(",")
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return value
    weights = {name.strip(): weight if equals else 1 for name, equals, weight in (i.partition("=") for i in value)}
    if len(weights) < len(value):
        raise ValueError("a model is named twice; name it once, with a weight")
    return weights


def _response_format(value: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if not isinstance(value.get("type"), str):
        raise ValueError("expected a type, such as {type: json_object}")
    inner = value.get("json_schema")
    if value["type"] == "json_schema" and not (
        isinstance(inner, dict) and isinstance(inner.get("name"), str) and isinstance(inner.get("schema"), dict)
    ):
        raise ValueError("write it as {type: json_schema, json_schema: {name: NAME, schema: {...}}}")
    return value


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("a name cannot hold line breaks or control characters")
    return name


Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_printable)]
Weight = Annotated[float, Field(ge=MIN_WEIGHT, le=MAX_WEIGHT), BeforeValidator(not_a_switch)]
Models = Annotated[dict[Name, Weight], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_weighted_names)]
ExtraTokens = Annotated[Distribution, Within(0, MAX_TOKENS)]


class Traffic(Section):
    """One kind of conversation. `model_fields_set` tells a key that was given from its default."""

    input_tokens: TokenCounts = 128
    output_tokens: TokenCounts | None = 64
    token_ids: bool = False
    prefix_tokens: ExtraTokens = 0
    prefix_groups: Count = 1
    prompts_per_group: Count | None = None
    distinct_prompts: Count | None = None
    conversation_prefix_tokens: ExtraTokens = 0
    turns: Annotated[Distribution, Within(1, MAX_TURNS)] = 1
    think_time: Times = 0.0
    max_context: Tokens | None = None
    documents: Annotated[Whole, Field(ge=1, le=MAX_DOCUMENTS)] | None = None
    models: Models | None = None
    response_format: Annotated[dict[str, JsonValue], AfterValidator(_response_format)] | None = None
    cancel_share: Annotated[float, Field(ge=0, le=1), BeforeValidator(share_or_percent)] = 0.0
    cancel_after: Times = 0.0
    images: Images | None = None
    audio: Audio | None = None
    video: Video | None = None
    data: Data | None = None

    @model_serializer(mode="wrap")
    def _keep_given(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """A null or a default that was given overrides a preset, an outer key or a data file, so a record keeps it."""
        keys = dump(self)
        if not (info.include or info.exclude):
            keys |= {name: getattr(self, name) for name in sorted(self.model_fields_set - keys.keys())}
        return keys


class Member(Traffic):
    name: Name
    weight: Weight = 1.0


class Workload(Traffic):
    tokenizer: str | None = Field(None, min_length=1)
    trust_remote_code: bool = False
    preset: PresetName | None = None
    text_file: Path | None = None
    mix: list[Member] | None = Field(None, min_length=1, max_length=MAX_MEMBERS)

    @model_validator(mode="before")
    @classmethod
    def _over_preset(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("preset") in PRESETS:
            return preset_keys(keys["preset"]) | keys
        return keys

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        if self.mix and len({member.name for member in self.mix}) < len(self.mix):
            raise ValueError("two members of the mix have the same name; rename one")
        return self

    def traffic(self, member: Member | None = None) -> Traffic:
        """The outer traffic keys, under those of a member of the mix."""
        keys = {
            name: getattr(holder, name)
            for holder in (self, member or self)
            for name in holder.model_fields_set & Traffic.model_fields.keys()
        }
        return Traffic.model_construct(**keys)

    def all_traffic(self) -> list[Traffic]:
        return [self.traffic(member) for member in self.mix] if self.mix else [self.traffic()]
