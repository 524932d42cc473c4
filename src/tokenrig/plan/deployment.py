"""A server that tokenrig starts for the run."""

from typing import Literal

from pydantic import Field

from tokenrig.plan.values import Section
from tokenrig.sim.settings import SimSettings


class Deployment(Section):
    engine: Literal["sim"]
    options: SimSettings = Field(default_factory=SimSettings)
