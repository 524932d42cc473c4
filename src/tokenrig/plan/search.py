"""What `tokenrig search` varies, over which range, and for how long."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenrig.plan.checks import Check, share_or_percent
from tokenrig.plan.values import Rate, Seconds, Section

_RANGES = {"concurrency": (1, 1024), "rate": (0.01, 1000.0)}
_FALLS_WITH_LOAD = ("per_user", "share", "per_million")


class Search(Section):
    vary: Literal["concurrency", "rate"] = "concurrency"
    min: Rate | None = None
    max: Rate | None = None
    budget: Seconds = 600.0
    precision: Annotated[
        float, Field(ge=0.001, le=0.5), BeforeValidator(share_or_percent, json_schema_input_type=float | str)
    ] = 0.05

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.vary == "concurrency":
            if any(end and end != int(end) for end in (self.min, self.max)):
                raise ValueError("min and max count users, so they are whole numbers; for rates, add --vary rate")
            if self.precision != Search.model_fields["precision"].default:
                raise ValueError("precision is for rates, since concurrency is found exactly; add --vary rate")
        if self.lowest > self.highest:
            raise ValueError(f"min is over max ({self.highest:g}); lower min, or raise max")
        return self

    @property
    def lowest(self) -> float:
        return self.typed(self.min or min(_RANGES[self.vary][0], self.highest))

    @property
    def highest(self) -> float:
        return self.typed(self.max or _RANGES[self.vary][1])

    @property
    def first(self) -> float:
        return self.typed(self.min or min(1, self.highest))

    def typed(self, value: float) -> float:
        return int(value) if self.vary == "concurrency" else float(value)


def is_helped_by_load(check: Check) -> bool:
    """Such as a floor on throughput. Breaking it says that a load is too light, not too heavy."""
    falls = any(mark in name for name in check.path for mark in _FALLS_WITH_LOAD)
    return check.comparison.startswith("<") == falls
