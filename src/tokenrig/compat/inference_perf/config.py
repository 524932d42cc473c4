"""inference-perf's config, with its defaults."""

import os
import time
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tokenrig.compat.inference_perf.config_data import Block, Data, Trace
from tokenrig.plan.secrets import HIDDEN, public_url
from tokenrig.plan.values import MAX_STAGES

_Percent = Annotated[float, Field(ge=0, le=100)]
_REQUEST_STAGE = ("rate", "duration", "num_requests", "concurrency_level")
_SESSION_STAGE = ("concurrent_sessions", "session_rate", "num_sessions", "timeout")
_STAGE_NEEDS = {"concurrent": ("num_requests", "concurrency_level"), "trace_session_replay": ("concurrent_sessions",)}


class ResponseFormat(Block):
    type: Literal["json_schema", "json_object"] = "json_schema"
    name: str = "structured_output"
    json_schema: dict[str, JsonValue] | None = None


class Api(Block):
    type: Literal["completion", "chat", "anthropic_messages"] = "completion"
    streaming: bool = False
    headers: dict[str, str] | None = Field(None, repr=False)
    slo_unit: Literal["s", "ms", "us"] | None = None
    slo_tpot_header: str | None = None
    slo_ttft_header: str | None = None
    response_format: ResponseFormat | None = None
    session_id_header_key: str | None = None
    session_token_header_key: str | None = None

    def slo_header(self, metric: str) -> str:
        """The name, in lower case, of the header that holds the limit on `ttft` or `tpot`."""
        return str(getattr(self, f"slo_{metric}_header") or f"x-slo-{metric}-{self.slo_unit or 'ms'}").lower()

    def slo_seconds(self) -> dict[str, float]:
        """The limits on `ttft` and `tpot` that headers set."""
        headers = {name.lower(): value for name, value in (self.headers or {}).items()}
        per_second = {"s": 1, "ms": 1e3, "us": 1e6}[self.slo_unit or "ms"]
        values = {metric: headers.get(self.slo_header(metric), "default") for metric in ("ttft", "tpot")}
        try:
            return {metric: float(value) / per_second for metric, value in values.items() if value != "default"}
        except ValueError:
            raise ValueError("an SLO header must hold a number, or `default`") from None

    @model_validator(mode="after")
    def _limits_are_numbers(self) -> Self:
        self.slo_seconds()
        return self


class Server(Block):
    type: Literal["vllm", "sglang", "tgi", "mock"] = "vllm"
    model_name: str | None = None
    base_url: str
    ignore_eos: bool = True
    api_key: str | None = Field(None, repr=False)
    cert_path: str | None = None
    key_path: str | None = None


class Tokenizer(Block):
    pretrained_model_name_or_path: str | None = None
    trust_remote_code: bool | None = None
    token: str | None = Field(None, repr=False)
    load_timeout: PositiveFloat | None = 300.0


class Stage(Block):
    """`load.type` says which of these a stage needs."""

    rate: PositiveFloat | None = None
    duration: PositiveInt | None = None
    num_requests: PositiveInt | None = None
    concurrency_level: PositiveInt | None = None
    concurrent_sessions: NonNegativeInt | None = None
    session_rate: PositiveFloat | None = None
    num_sessions: PositiveInt | None = None
    timeout: PositiveFloat | None = None


class Sweep(Block):
    type: Literal["linear", "geometric"]
    num_requests: PositiveInt = 2000
    timeout: PositiveFloat = 60
    num_stages: int = Field(5, gt=0, lt=MAX_STAGES)
    stage_duration: PositiveInt = 180
    saturation_percentile: _Percent = 95


class Adapter(Block):
    name: str
    split: NonNegativeFloat


class Load(Block):
    type: Literal["constant", "poisson", "trace_replay", "concurrent", "trace_session_replay"] = "constant"
    interval: NonNegativeFloat = 1.0
    stages: list[Stage] = Field([], max_length=MAX_STAGES)
    sweep: Sweep | None = None
    num_workers: NonNegativeInt = os.cpu_count() or 1
    worker_max_concurrency: int = 100
    worker_max_tcp_connections: int = 2500
    trace: Trace | None = None
    circuit_breakers: list[str] = []
    request_timeout: PositiveFloat | None = None
    request_retries: NonNegativeInt = 0
    request_retry_backoff_sec: NonNegativeFloat = 0.5
    stage_teardown_grace_seconds: NonNegativeFloat = 120.0
    lora_traffic_split: list[Adapter] | None = None
    base_seed: int = Field(default_factory=lambda: time.time_ns() // 1_000_000)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        needed = _STAGE_NEEDS.get(self.type, ("rate", "duration"))
        allowed = _REQUEST_STAGE if self.type == "concurrent" else needed
        allowed = _SESSION_STAGE if self.type == "trace_session_replay" else allowed
        for number, stage in enumerate(self.stages):
            given = [key for key in Stage.model_fields if getattr(stage, key) is not None]
            if missing := [key for key in needed if key not in given]:
                raise ValueError(f"stage {number} needs {' and '.join(missing)} for the type {self.type}")
            if foreign := [key for key in given if key not in allowed]:
                raise ValueError(f"stage {number} has {foreign[0]}, which is not for the type {self.type}; remove it")
        if self.sweep and self.type not in ("constant", "poisson"):
            raise ValueError("a sweep chooses rates, so it needs the type constant or poisson")
        if self.lora_traffic_split and abs(sum(adapter.split for adapter in self.lora_traffic_split) - 1) > 1e-6:
            raise ValueError("the shares in lora_traffic_split must add up to 1")
        return self


class Prometheus(Block):
    scrape_interval: NonNegativeInt = 15
    url: str | None = None
    filters: list[str] = []
    google_managed: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.url) == self.google_managed:
            raise ValueError("give exactly one of url and google_managed")
        return self


class Metrics(Block):
    type: Literal["prometheus", "default"]
    prometheus: Prometheus | None = None


class PerRequestFields(Block):
    request: bool = True
    response: bool = True
    info: bool = True
    response_chunks: bool = True
    computed_metrics: bool = False


class RequestLifecycle(Block):
    summary: bool | None = True
    per_stage: bool | None = True
    per_request: bool | None = False
    per_request_fields: PerRequestFields = Field(default_factory=PerRequestFields)
    per_adapter: bool | None = True
    per_adapter_stage: bool | None = False
    percentiles: list[_Percent] = Field([0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9], max_length=1000)
    use_server_output_tokens: bool = False
    max_error_messages: NonNegativeInt = 100


class PrometheusReport(Block):
    summary: bool | None = True
    per_stage: bool | None = False


class SessionLifecycle(Block):
    summary: bool | None = True
    per_stage: bool | None = True
    per_session: bool | None = False


class Goodput(Block):
    constraints: dict[str, float] = {}


class Report(Block):
    request_lifecycle: RequestLifecycle = Field(default_factory=RequestLifecycle)
    prometheus: PrometheusReport | None = Field(default_factory=PrometheusReport)
    session_lifecycle: SessionLifecycle = Field(default_factory=SessionLifecycle)
    goodput: Goodput | None = None


class Folder(Block):
    path: str = Field(default_factory=lambda: time.strftime("reports-%Y%m%d-%H%M%S"))
    report_file_prefix: str | None = None


class Bucket(Folder):
    bucket_name: str


class S3Bucket(Bucket):
    endpoint_url: str | None = None
    region_name: str | None = None
    addressing_style: Literal["auto", "virtual", "path"] | None = None


class Storage(Block):
    local_storage: Folder = Field(default_factory=Folder)
    google_cloud_storage: Bucket | None = None
    simple_storage_service: S3Bucket | None = None


class Trigger(Block):
    type: Literal["consecutive", "rate_over_window"]
    threshold: NonNegativeFloat
    window_sec: PositiveFloat | None = None
    min_samples: NonNegativeInt = 0

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.type == "consecutive" and (self.threshold < 1 or self.threshold % 1):
            raise ValueError("threshold must be a whole number of at least 1")
        if self.type == "rate_over_window" and (self.threshold > 1 or not self.window_sec):
            raise ValueError("rate_over_window needs window_sec, and a threshold from 0 to 1")
        return self


class Expressions(Block):
    matches: list[str] = Field(min_length=1)
    rules: list[str] = []


class CircuitBreaker(Block):
    name: str
    metrics: Expressions
    triggers: list[Trigger]


class Config(Block):
    api: Api = Field(default_factory=Api)
    data: Data = Field(default_factory=Data)
    load: Load = Field(default_factory=Load)
    metrics: Metrics | None = None
    report: Report = Field(default_factory=Report)
    storage: Storage | None = Field(default_factory=Storage)
    server: Server | None = None
    tokenizer: Tokenizer | None = None
    circuit_breakers: list[CircuitBreaker] | None = None

    def public(self) -> dict[str, Any]:
        """The effective config, safe to store. Any header but an SLO's may be a key."""
        data: dict[str, Any] = _without_secrets(self.model_dump(mode="json", by_alias=True))
        data["api"]["response_format"] = self.api.response_format and self.api.response_format.model_dump(mode="json")
        plain = {self.api.slo_header("ttft"), self.api.slo_header("tpot")}
        if self.api.headers:
            data["api"]["headers"] = {k: v if k.lower() in plain else HIDDEN for k, v in self.api.headers.items()}
        keys = _SESSION_STAGE if self.load.type == "trace_session_replay" else _REQUEST_STAGE
        data["load"]["stages"] = [{key: stage[key] for key in keys} for stage in data["load"]["stages"]]
        return data


def _without_secrets(value: Any, key: str = "") -> Any:
    if key in ("api_key", "token", "storage_options") and value:
        return HIDDEN
    if isinstance(value, dict):
        return {name: _without_secrets(item, name) for name, item in value.items()}
    if key in ("url", "base_url", "endpoint_url") and isinstance(value, str):
        try:
            return public_url(value if "://" in value else f"http://{value}")
        except ValueError:
            return HIDDEN
    return value
