"""The `data` section of inference-perf's config, with its defaults."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)


class Block(BaseModel):
    """Unknown keys are held until the reader has warned about them."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=())


# A value's shape picks its side of a union, so that an error is about the form that was written.
FORMS = ("<one>", "<map>", "<list>")
_One, _Map, _List = (Tag(form) for form in FORMS)
_ByShape = Discriminator(lambda value: FORMS[2 if isinstance(value, list) else isinstance(value, dict | Block)])
_OneOrList = Discriminator(lambda value: FORMS[2 * isinstance(value, list)])


class Dist(Block):
    type: Literal["normal", "lognormal", "uniform", "fixed", "skew_normal", "poisson"] = "normal"
    min: int = 10
    max: int = 1024
    mean: float = 512
    std_dev: NonNegativeFloat = 200
    variance: NonNegativeFloat | None = None
    skew: float = 0.0
    total_count: int | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); give both")
        if self.variance is not None and self.std_dev and "std_dev" in self.model_fields_set:
            raise ValueError("give std_dev or variance, not both")
        return self

    @property
    def deviation(self) -> float:
        return self.std_dev if self.variance is None else math.sqrt(self.variance)


class Size(Block):
    width: PositiveInt
    height: PositiveInt


Length = Annotated[Annotated[NonNegativeInt, _One] | Annotated[Dist, _Map], _ByShape]
Point = Annotated[Annotated[float, Field(ge=0, le=1), _One] | Annotated[Dist, _Map], _ByShape]
Resolution = Annotated[Annotated[Literal["4k", "1080p", "720p", "360p"], _One] | Annotated[Size, _Map], _ByShape]


class Weighted(Block):
    weight: NonNegativeFloat = 1.0


class WeightedResolution(Weighted):
    resolution: Resolution


class Profile(Block):
    resolution: Resolution
    frames: PositiveInt


class WeightedProfile(Weighted):
    profile: Profile


class WeightedDuration(Weighted):
    duration: PositiveFloat


class Media(Block):
    count: Dist | None = None
    insertion_point: Point | None = None


class Image(Media):
    resolutions: (
        Annotated[Annotated[Resolution, _One] | Annotated[list[WeightedResolution], _List], _OneOrList] | None
    ) = None
    representation: Literal["png", "jpeg"] = "png"


class Video(Media):
    profiles: Annotated[Annotated[Profile, _One] | Annotated[list[WeightedProfile], _List], _OneOrList] | None = None
    representation: Literal["mp4", "png_frames", "jpeg_frames"] = "mp4"


class Audio(Media):
    durations: (
        Annotated[Annotated[PositiveFloat, _One] | Annotated[list[WeightedDuration], _List], _OneOrList] | None
    ) = None


class Multimodal(Block):
    image: Image | None = None
    video: Video | None = None
    audio: Audio | None = None


def _two_names(short: str, long: str) -> Any:
    return Field(10, gt=0, validation_alias=AliasChoices(long, short), serialization_alias=long)


class SharedPrefix(Block):
    num_groups: int = _two_names("num_groups", "num_unique_system_prompts")
    num_prompts_per_group: int = _two_names("num_prompts_per_group", "num_users_per_system_prompt")
    system_prompt_len: Length = 100
    question_len: Length = 50
    output_len: Length = 50
    seed: int | None = None
    question_distribution: Dist | None = None
    output_distribution: Dist | None = None
    enable_multi_turn_chat: bool = False
    multimodal: Multimodal | None = None

    @model_validator(mode="after")
    def _said_once(self) -> Self:
        for name in {"num_groups", "num_prompts_per_group"} & (self.model_extra or {}).keys():
            raise ValueError(f"{name} is also given under its long name; keep one")
        for side in ("question", "output"):
            if getattr(self, f"{side}_distribution") and isinstance(getattr(self, f"{side}_len"), Dist):
                raise ValueError(f"{side}_len and {side}_distribution are both distributions; keep one")
        return self


class ConversationReplay(Block):
    seed: int = 42
    num_conversations: PositiveInt = 200
    shared_system_prompt_len: NonNegativeInt = 8359
    dynamic_system_prompt_len: Dist | None = None
    turns_per_conversation: Dist | None = None
    input_tokens_per_turn: Dist | None = None
    output_tokens_per_turn: Dist | None = None
    tool_call_latency_sec: Dist | None = None
    max_model_len: int | None = None


class Replay(Block):
    trace_directory: str | None = None
    trace_files: list[str] | None = None
    hf_dataset_path: Annotated[Annotated[str, _One] | Annotated[dict[str, JsonValue], _Map], _ByShape] | None = None
    filter: str | None = None
    use_static_model: bool = False
    static_model_name: str = ""
    model_mapping: dict[str, str] | None = None
    default_max_tokens: PositiveInt = 1000
    override_tool_call_max_tokens: bool = True
    tool_choice_mode: Literal["force_recorded", "as_recorded"] = "force_recorded"
    inject_random_session_id: bool = False
    duplicate_sessions_target: PositiveInt | None = None
    max_wait_ms: NonNegativeInt = 15000
    predecessor_wait_timeout_sec: NonNegativeFloat = 3600.0
    include_errors: bool = True
    skip_invalid_files: bool = False
    bad_tool_call_handling: Literal["none", "use_recorded"] = "none"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(map(bool, (self.trace_directory, self.trace_files, self.hf_dataset_path))) != 1:
            raise ValueError("give exactly one of trace_directory, trace_files and hf_dataset_path")
        if self.use_static_model and not self.static_model_name:
            raise ValueError("use_static_model needs static_model_name")
        return self


class OtelReplay(Replay):
    disable_output_substitution: bool = False
    attribute_to_header_map: dict[str, str] | None = None
    attribute_to_label_map: dict[str, str] | None = None


class WekaReplay(Replay):
    trace_idle_gap_cap_seconds: float = 60.0
    ignore_trace_delays: bool = False
    use_think_time_only: bool = False
    default_block_size: PositiveInt = 64
    num_dataset_entries: PositiveInt = 100
    datagen_workers: PositiveInt | None = None


class VisionArena(Block):
    hf_dataset_name: str = "lmarena-ai/VisionArena-Chat"
    hf_split: str = "train"
    hf_data_files: str | None = None
    num_rows: PositiveInt = 1000
    max_images_per_request: PositiveInt = 1
    insertion_point: Point | None = 0.0


class Trace(Block):
    file: str
    format: Literal["AzurePublicDataset"] = "AzurePublicDataset"


class Data(Block):
    type: Literal[
        "mock",
        "shareGPT",
        "synthetic",
        "random",
        "shared_prefix",
        "cnn_dailymail",
        "infinity_instruct",
        "billsum_conversations",
        "otel_trace_replay",
        "weka_trace_replay",
        "conversation_replay",
        "visionarena",
        "synthetic_agentic",
    ] = "mock"
    path: str | None = None
    corpus_file_path: str | None = None
    input_distribution: Dist | None = None
    output_distribution: Dist | None = None
    shared_prefix: SharedPrefix | None = None
    multimodal: Multimodal | None = None
    trace: Trace | None = None
    otel_trace_replay: OtelReplay | None = None
    weka_trace_replay: WekaReplay | None = None
    conversation_replay: ConversationReplay | None = None
    visionarena: VisionArena | None = None
    synthetic_agentic: dict[str, JsonValue] | None = None
    use_chat_template: bool = False
