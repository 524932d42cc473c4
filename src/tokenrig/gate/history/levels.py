"""Where each metric of a series stands now."""

from dataclasses import dataclass

from tokenrig.errors import TokenrigError
from tokenrig.gate.history.series import Series, values_of
from tokenrig.gate.rule import Metric, judge, metric_named
from tokenrig.gate.trend import drift


@dataclass(frozen=True)
class Level:
    latest: float
    baseline: float | None
    noise: float | None
    drift: float | None  # at the default tolerance


def known_metric(name: str) -> Metric | None:
    """An import may hold a metric that this version cannot judge."""
    try:
        return metric_named(name)
    except TokenrigError:
        return None


def levels(series: Series) -> dict[str, Level]:
    baseline, measured = series.baseline(), series.serving()
    found = {}
    for name in series.metric_names:
        latest = values_of(series.entries, name)[-1]
        if metric := known_metric(name):
            now = judge(metric, values_of(baseline, name), [latest], may_rerun=False)
            found[name] = Level(latest, now.baseline, now.noise, drift(metric, values_of(measured, name)))
        else:
            found[name] = Level(latest, None, None, None)
    return found


def baseline_of(metric: Metric | None, values: list[float]) -> float | None:
    return judge(metric, values, values[-1:], may_rerun=False).baseline if metric and values else None
