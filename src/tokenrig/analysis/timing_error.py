"""How far the client's late reads can have moved a stage's figures."""

from typing import NamedTuple

from tokenrig.analysis.distribution import PERCENTILES, describe
from tokenrig.analysis.samples import Samples


class Overstatement(NamedTuple):
    by_ms: float  # at most
    figure_ms: float
    name: str


def overstatements(samples: Samples) -> list[Overstatement]:
    """Each percentile, against what it would be if every inexact event had come at its earliest."""
    ok = samples.succeeded
    pairs = {
        "TTFT": (describe(ok["ttft"]), describe(ok["ttft"] - ok["first_error"])),
        "ITL": (samples.gaps.describe(), samples.least_gaps.describe()),
        "e2e": (describe(ok["e2e"]), describe(ok["e2e"] - ok["last_error"])),
    }
    return [
        Overstatement(round(measured[f"p{p}"] - least[f"p{p}"], 6), measured[f"p{p}"], f"p{p} {name}")
        for name, (measured, least) in pairs.items()
        if measured["count"]
        for p in PERCENTILES
    ]


def timing_error_ms(samples: Samples) -> float | None:
    of_events: float | None = samples.errors.describe()["p99"]
    return None if of_events is None else max([of_events, *(each.by_ms for each in overstatements(samples))])
