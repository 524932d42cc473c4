"""The simulator's options. Plans embed this model, so it imports only pydantic."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Fault = Literal[
    "http_429", "http_500", "http_503", "reset", "truncate", "error_event", "bad_json", "empty",
    "stall", "hang", "short", "no_usage", "no_done", "echo_prompt", "buffer", "skip_transfer", "corrupt_transfer",
]  # fmt: skip

_DAY_MS = 86_400_000


class SimSettings(BaseModel):
    """The default costs resemble an 8B model on one data-centre GPU."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = Field(default="sim", min_length=1, max_length=256, description="The served model name.")
    adapters: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...] = Field(
        default=(), description="Further model names, each with its own prefix cache; repeatable."
    )
    max_model_len: int = Field(
        default=131_072, ge=2, le=10**7, description="Most tokens in one request, prompt and output together."
    )
    max_num_seqs: int = Field(default=256, ge=1, le=10**6, description="Most requests running at once.")
    max_num_batched_tokens: int = Field(
        default=8192, ge=1, le=10**7, description="Most tokens in one step; longer prompts are prefilled in chunks."
    )
    kv_capacity_tokens: int = Field(
        default=400_000, ge=16, le=10**8, description="Size of the KV cache; when it is full, requests are preempted."
    )
    prefix_cache: bool = Field(default=True, description="Reuse the KV blocks of prompts that start alike.")
    step_ms: float = Field(default=6.0, ge=0, le=_DAY_MS, description="Base cost of a step.")
    decode_ms_per_seq: float = Field(
        default=0.05, ge=0, le=_DAY_MS, description="Added to a step for each request that is decoding."
    )
    prefill_ms_per_token: float = Field(
        default=0.025, ge=0, le=_DAY_MS, description="Added to a step for each prompt token that it computes."
    )
    ttft_ms: float | None = Field(
        default=None, ge=0, le=_DAY_MS, description="Time to the first token. Selects fixed timing, with no queueing."
    )
    itl_ms: float | None = Field(
        default=None, ge=0, le=_DAY_MS, description="Time between tokens. Selects fixed timing, with no queueing."
    )
    tokens_per_event: int = Field(
        default=1, ge=1, le=10**6, description="Tokens in each streamed event after the first."
    )
    api_key: str | None = Field(
        default=None, min_length=1, max_length=4096, repr=False, description="Demand this key on /v1 routes."
    )
    seed: int = Field(default=0, ge=0, lt=2**64, description="Picks the generated words.")
    faults: dict[Fault, Annotated[float, Field(ge=0, le=1)]] = Field(
        default_factory=dict, description="The share of requests that get each kind of fault."
    )
    stall_ms: float = Field(default=2000.0, ge=0, le=_DAY_MS, description="Length of the pause in a stall fault.")
    role: Literal["prefill", "decode"] | None = Field(
        default=None, description="Be one worker of a disaggregated deployment."
    )
    transfer: Literal["nixl", "socket"] | None = Field(
        default=None, description="How a worker moves its KV cache; by default NIXL, if it is installed."
    )
    kv_bytes_per_token: int = Field(
        default=256, ge=1, le=2**22, description="Bytes of KV cache that a prefill worker sends for each prompt token."
    )
    kv_lease_ms: float = Field(
        default=30_000.0, gt=0, le=_DAY_MS, description="How long a prefill worker keeps a KV cache that nobody reads."
    )

    @field_validator("adapters", mode="before")
    @classmethod
    def _names_in_text(cls, adapters: object) -> object:
        return [name.strip() for name in adapters.split(",")] if isinstance(adapters, str) else adapters

    @field_validator("faults")
    @classmethod
    def _shares_fit(cls, faults: dict[Fault, float]) -> dict[Fault, float]:
        if math.fsum(faults.values()) > 1 + 1e-9:
            raise ValueError("the shares add up to more than 1, but a request gets at most one fault")
        return faults
