"""What the server runs on, for throughput by GPU, cost and energy."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from tokenrig.plan.values import Section, Whole, not_a_switch

_Amount = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(not_a_switch)]


class Hardware(Section):
    """The price and the power are those of the whole deployment, not of one GPU."""

    name: str | None = Field(None, min_length=1, max_length=200)
    gpus: Annotated[Whole, Field(ge=1, le=1_000_000)] | None = None
    price_per_hour: _Amount | None = None
    power_w: _Amount | None = None
