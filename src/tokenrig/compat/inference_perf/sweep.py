"""A sweep: a burst finds the rate at which the server drains its queue, and the stages rise to it."""

from collections import Counter

from tokenrig.compat.inference_perf.config import Sweep
from tokenrig.compat.inference_perf.stages import PROBE_S
from tokenrig.load.messages import Report
from tokenrig.record.model import StageRecord

_SAMPLE_NS = 500_000_000
_LOWEST_RATE = 0.01


class Probe:
    """A watcher that ends the burst at the sweep's timeout."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._ends: list[int] = []

    def observe(self, worker: int, report: Report) -> None:
        self._ends += [each.end_ns for each in report.records if each.status == "succeeded" and each.end_ns]

    def says_stop(self, stage: StageRecord, now: int) -> bool:
        return now - stage.start_ns > self._sweep.timeout * 1e9

    def saturation(self, start_ns: int) -> float | None:
        """None if there was no queue left to drain when the burst ended."""
        import numpy

        sent_ns = start_ns + PROBE_S * 10**9
        samples = Counter((end - sent_ns) // _SAMPLE_NS for end in self._ends if end >= sent_ns)
        # The last sample is cut short.
        rates = [count * 1e9 / _SAMPLE_NS for _, count in sorted(samples.items())[:-1]]
        return float(numpy.percentile(rates, self._sweep.saturation_percentile)) if len(rates) >= 2 else None


def sweep_rates(sweep: Sweep, saturation: float) -> list[float]:
    shares = [number / max(sweep.num_stages - 1, 1) for number in range(sweep.num_stages)]
    if sweep.type == "linear":
        rates = [1 + (saturation - 1) * share for share in shares]
    else:
        rates = [1 + saturation - saturation ** (1 - share) for share in shares]
    return [max(round(rate, 2), _LOWEST_RATE) for rate in rates]
