"""Seeded draws that are pure functions of their arguments, so that any worker can make any of them."""

import math
import struct
from bisect import bisect
from hashlib import blake2b
from itertools import accumulate
from statistics import NormalDist

from tokenrig.plan.distribution import Curve, Distribution, Mix

_TWO_NUMBERS = struct.Struct("<2Q")
_normal_at = NormalDist().inv_cdf
# Above this mean, summing Poisson terms is slow, and a corrected normal is within 0.1% at every quantile.
_MOST_SUMMED_MEAN = 30


def draw(distribution: Distribution, seed: int, what: str, index: int) -> float:
    """Draws with different `what` or `index` are independent."""
    return _draw(distribution, seed, what, index, False)


def draw_count(distribution: Distribution, seed: int, what: str, index: int) -> int:
    """A whole number. Both ends of a uniform range are as likely as any value between."""
    if type(distribution) is int:
        return distribution
    return round(_draw(distribution, seed, what, index, True))


def uniforms(seed: int, what: str, index: int) -> tuple[float, float]:
    """Two independent numbers strictly between 0 and 1."""
    key = f"{seed}/{index}/{what}".encode(errors="surrogatepass")
    first, second = _TWO_NUMBERS.unpack(blake2b(key, digest_size=16).digest())
    return ((first >> 12) + 0.5) / 2**52, ((second >> 12) + 0.5) / 2**52


def _draw(distribution: Distribution, seed: int, what: str, index: int, whole: bool) -> float:
    if isinstance(distribution, Curve):
        value = _on_curve(distribution, *uniforms(seed, what, index), whole)
        return min(max(value, distribution.min), distribution.max)
    if isinstance(distribution, Mix):
        ends = list(accumulate(distribution.weights))
        chosen = bisect(ends, uniforms(seed, what, index)[0] * ends[-1], hi=len(ends) - 1)
        return _draw(distribution.values[chosen], seed, what + "@", index, whole)
    return distribution


def _on_curve(curve: Curve, first: float, second: float, whole: bool) -> float:
    if curve.kind == "uniform":
        span = curve.max - curve.min
        return curve.min + (math.floor(first * (span + 1)) if whole else first * span)
    if curve.kind == "poisson":
        return _poisson(curve.parameters[0], first)
    centre, spread, *shape = curve.parameters
    normal = _normal_at(first)
    if curve.kind == "lognormal":
        mean = centre - curve.shift
        variance = math.log1p((spread / mean) ** 2)
        return curve.shift + mean * math.exp(math.sqrt(variance) * normal - variance / 2)
    if shape:
        normal = (shape[0] * abs(normal) + _normal_at(second)) / math.hypot(1, shape[0])
    return centre + spread * normal


def _poisson(mean: float, share: float) -> int:
    if mean > _MOST_SUMMED_MEAN:
        normal = _normal_at(share)
        return round(mean + math.sqrt(mean) * normal + (normal * normal - 1) / 6)
    count, term = 0, math.exp(-mean)
    while share > term > 0:
        share -= term
        count += 1
        term *= mean / count
    return count
