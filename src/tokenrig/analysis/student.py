"""Student's t distribution, which is all that tokenrig would need scipy for."""

import math
from functools import lru_cache

import numpy as np

_STEPS = 20_000
_WIDTHS = 12  # of the density's peak; nothing measurable lies beyond


@lru_cache(maxsize=256)
def t_quantile(probability: float, degrees: float) -> float:
    """The t with `probability` below it, for one degree of freedom or more."""
    if not (0 < probability < 1 and degrees >= 1):
        raise ValueError("expected a probability between 0 and 1, and at least one degree of freedom")
    # With t = sqrt(degrees) * tan(angle), the angle's density is a power of its cosine, on a finite range.
    edges = np.linspace(0, min(math.pi / 2, _WIDTHS / math.sqrt(degrees)), _STEPS + 1)
    mass = np.concatenate(([0], np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))))
    angle = float(np.interp(abs(2 * probability - 1) * mass[-1], mass, edges))
    return math.copysign(math.sqrt(degrees) * math.tan(angle), probability - 0.5)
