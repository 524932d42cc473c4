"""A suite's `gate:` section: what is judged, and how strictly."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tokenrig.plan.checks import parse_change
from tokenrig.plan.values import Section, Whole, comma_list


def _by_name(value: Any) -> Any:
    names = comma_list(value) if isinstance(value, str) else value
    return dict.fromkeys(map(str, names)) if isinstance(names, list) else names


Tolerance = Annotated[float, BeforeValidator(lambda value: parse_change(str(value)))]
# A list of names, or each name with a tolerance of its own.
Metrics = Annotated[dict[str, Tolerance | None], Field(min_length=1, max_length=50), BeforeValidator(_by_name)]


class GateSection(Section):
    """None leaves the choice to the gate."""

    metrics: Metrics | None = None
    tolerance: Tolerance | None = None
    max_runs: Annotated[Whole, Field(ge=1, le=100)] | None = None
