"""Confidence intervals for percentiles of correlated samples, such as the latencies of requests that share a queue."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tokenrig.analysis.student import t_quantile

_BATCHES = 10


def percentile_interval(
    values_in_start_order: ArrayLike, p: float, confidence: float = 0.95
) -> tuple[float | None, float | None]:
    """`p` is a share, such as 0.99. NaN values are left out. An end that needs more values is None."""
    if not 0 < p < 1:
        raise ValueError("p is a share between 0 and 1")
    values = np.asarray(values_in_start_order, np.float64)
    values = values[~np.isnan(values)]
    if values.size < _BATCHES:
        return None, None
    under = values <= np.quantile(values, p)
    shares = [batch.mean() for batch in np.array_split(under, _BATCHES)]
    error = max(float(np.std(shares, ddof=1)) / math.sqrt(_BATCHES), math.sqrt(p * (1 - p) / values.size))
    margin = t_quantile((1 + confidence) / 2, _BATCHES - 1) * error
    low, high = (float(np.quantile(values, end)) if 0 <= end <= 1 else None for end in (p - margin, p + margin))
    return low, high
