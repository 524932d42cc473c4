"""Counts over time, in a bounded number of bins."""

import numpy as np
from numpy.typing import NDArray

from tokenrig.analysis.distribution import Floats

_BINS = 8192
_FINEST_NS = 1e9 / 1024  # doubling it reaches exactly one second


class Timeline:
    """Bins start at `start_ns`, and double in width whenever a time falls beyond the last."""

    def __init__(self, start_ns: int = 0) -> None:
        self.start_ns = start_ns
        self._width_ns = _FINEST_NS
        self._bins = np.zeros(_BINS)

    def add(self, times_ns: Floats | NDArray[np.int64], amounts: Floats | None = None) -> None:
        if not times_ns.size:
            return
        while times_ns.max() - self.start_ns >= self._width_ns * _BINS:
            self._bins = np.concatenate((self._bins[::2] + self._bins[1::2], np.zeros(_BINS // 2)))
            self._width_ns *= 2
        bins = ((times_ns - self.start_ns) / self._width_ns).astype(np.intp).clip(0, _BINS - 1)
        self._bins += np.bincount(bins, amounts, _BINS)

    def per_second(self, edges_ns: Floats) -> Floats:
        """The rate between each two neighbouring times of the run's clock."""
        own_edges = self.start_ns + np.arange(_BINS + 1) * self._width_ns
        totals = np.interp(edges_ns, own_edges, np.concatenate(([0], self._bins.cumsum())))
        return np.asarray(np.diff(totals) / np.diff(edges_ns) * 1e9, np.float64)
