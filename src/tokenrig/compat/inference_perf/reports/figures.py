"""Statistics that several reports share."""

from collections.abc import Sequence

import numpy as np

from tokenrig.compat.inference_perf.reports.requests import Floats, Request

Samples = Sequence[float] | Floats


def spread(samples: Samples, percentiles: Sequence[float]) -> dict[str, float] | None:
    if not len(samples):
        return None
    values = np.asarray(samples, dtype=np.float64)
    names = ("median" if percentile == 50 else f"p{percentile:g}" for percentile in percentiles)
    ends = {"mean": float(values.mean()), "min": float(values.min()), "max": float(values.max())}
    return ends | dict(zip(names, np.percentile(values, percentiles).tolist(), strict=True))


def latencies(successes: Sequence[Request], name: str) -> Samples:
    if name == "itl":
        return np.concatenate([np.empty(0), *(np.diff(request.token_times) for request in successes)])
    return [value for request in successes if (value := request.latency(name)) is not None]


def window(requests: Sequence[Request]) -> float:
    return max(request.end for request in requests) - min(request.start for request in requests)


def per_second(total: float, seconds: float) -> float:
    return total / seconds if seconds > 0 else 0.0
