"""AIPerf's `effective_*` and `active_*` metrics: step functions of time, described with time as the weight."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def over_time(spans: Floats) -> dict[str, dict[str, float]]:
    """Each row of `spans` is a request's start, first token and end in seconds, then its two lengths, or NaN."""
    start, first, end, isl, osl = spans.T
    edges = np.unique(spans[:, :3][~np.isnan(spans[:, :3])])
    widths = np.diff(edges)

    def level(begins: Floats, ends: Floats, amounts: Floats | None = None) -> Floats:
        """How many spans are open at each step, or the rate at which they deliver their amounts."""
        kept = ends > begins if amounts is None else (ends > begins) & ~np.isnan(amounts)
        begins, ends = begins[kept], ends[kept]
        heights = np.ones(begins.size) if amounts is None else amounts[kept] / (ends - begins)
        rises, falls = (np.bincount(np.searchsorted(edges, at), heights, edges.size) for at in (begins, ends))
        return np.asarray(np.maximum(0, np.cumsum(rises - falls)[:-1]).round(6), np.float64)

    in_flight, always = level(start, end), np.ones(widths.size)
    curves = {"effective_concurrency": (in_flight, always)}
    if not np.isnan(first).all():
        total = np.zeros(widths.size)
        for phase, begins, ends, tokens in (("prefill", start, first, isl), ("decode", first, end, osl - 1)):
            users, rate = level(begins, ends), level(begins, ends, tokens)
            total += rate
            curves[f"effective_{phase}_concurrency"] = users, always
            for span, when in (("effective", always), ("active", users)):
                curves[f"{span}_{phase}_throughput"] = rate, when
                curves[f"{span}_{phase}_throughput_per_user"] = rate / np.maximum(users, 1), when
        curves |= {"effective_total_throughput": (total, always), "active_total_throughput": (total, in_flight)}
    return {tag: _weighted(values[when > 0], widths[when > 0]) for tag, (values, when) in curves.items() if when.any()}


def _weighted(values: Floats, weights: Floats) -> dict[str, float]:
    order = np.argsort(values)
    shares = np.cumsum(weights[order]) / weights.sum()
    mean = np.average(values, weights=weights)
    ranks = {f"p{rank}": values[order][np.searchsorted(shares, rank / 100)] for rank in (50, 90, 95, 99)}
    deviation = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    figures = {"avg": mean, **ranks, "min": values.min(), "max": values.max(), "std": deviation}
    return {name: float(value) for name, value in figures.items()}
