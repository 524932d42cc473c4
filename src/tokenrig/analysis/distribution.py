"""Percentiles of samples in nanoseconds, reported in milliseconds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenrig.plan.checks import STATISTICS

Floats = NDArray[np.float64]
Figures = dict[str, Any]

PERCENTILES = (50, 90, 95, 99)
_EXACT_SAMPLES = 1_000_000
_BIN_WIDTH = math.log(1.001)
_BINS = math.ceil(math.log(2**64) / _BIN_WIDTH)


def to_ms(nanoseconds: float) -> float:
    return round(float(nanoseconds) / 1e6, 6)


def total(counts: Floats) -> int | None:
    """A sum that lacks a term is unknown."""
    return None if np.isnan(counts).any() else int(counts.sum())


def ratio(amount: float | None, whole: float | None) -> float | None:
    return amount / whole if amount is not None and whole else None


def describe(samples: Floats) -> Figures:
    """Exact figures. NaN marks a request that has no such sample."""
    known = samples[~np.isnan(samples)]
    if not known.size:
        return {"count": 0} | dict.fromkeys(STATISTICS)
    return _figures(known.size, known.mean(), known.min(), *np.percentile(known, PERCENTILES), known.max())


def _figures(count: int, *values: float) -> Figures:
    return {"count": count} | {name: to_ms(value) for name, value in zip(STATISTICS, values, strict=True)}


class Pool:
    """Any number of samples in bounded memory: exact while they are few, then a histogram with bins of 0.1%."""

    def __init__(self, exact_samples: int = _EXACT_SAMPLES) -> None:
        self.count = 0
        self._exact_samples = exact_samples
        self._zeros = 0
        self._kept: list[NDArray[np.int64]] = []  # those above zero
        self._bins = np.zeros(_BINS, np.int64)
        self._sum, self._least, self._most = 0.0, math.inf, 0.0

    def add_zeros(self, count: int) -> None:
        self.count += count
        self._zeros += count

    def add(self, samples: NDArray[np.int64]) -> None:
        positive = samples[samples > 0]
        self.add_zeros(samples.size - positive.size)
        if not positive.size:
            return
        self.count += positive.size
        self._sum += float(positive.sum(dtype=np.float64))
        self._least, self._most = min(self._least, float(positive.min())), max(self._most, float(positive.max()))
        self._kept.append(positive)
        if self.count - self._zeros > self._exact_samples:
            while self._kept:
                self._bins += np.bincount((np.log(self._kept.pop()) / _BIN_WIDTH).astype(np.intp), minlength=_BINS)

    def describe(self) -> Figures:
        if not self.count:
            return describe(np.empty(0))
        least = 0 if self._zeros else self._least
        return _figures(self.count, self._sum / self.count, least, *self._percentiles(self._zeros), self._most)

    def median_above_zero_ms(self) -> float | None:
        return to_ms(self._percentiles(zeros=0)[0]) if self.count > self._zeros else None

    def _percentiles(self, zeros: int) -> Floats:
        positives = self.count - self._zeros
        if not positives:
            return np.zeros(len(PERCENTILES))
        ranks = np.array(PERCENTILES) / 100 * (positives + zeros - 1)
        neighbours = np.array([np.floor(ranks), np.ceil(ranks)], np.int64) - zeros
        below, above = np.where(neighbours < 0, 0.0, self._positive_at(np.maximum(neighbours, 0)))
        return np.asarray(below + (above - below) * (ranks % 1), np.float64)

    def _positive_at(self, ranks: NDArray[np.int64]) -> Floats:
        if self._kept:
            kept = np.concatenate(self._kept)
            kept.sort()
            return kept[ranks].astype(np.float64)
        bins = np.searchsorted(self._bins.cumsum(), ranks, side="right")
        return np.asarray(np.exp((bins + 0.5) * _BIN_WIDTH).clip(self._least, self._most), np.float64)
