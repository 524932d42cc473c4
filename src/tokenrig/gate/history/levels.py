"""Where each metric of a series stands now."""

from dataclasses import dataclass
from statistics import median

from tokenrig.errors import TokenrigError
from tokenrig.gate.history.records import Entry
from tokenrig.gate.history.series import Series, values_of
from tokenrig.gate.rule import DEFAULT_TOLERANCE, Metric, judge, metric_named
from tokenrig.gate.trend import drift


@dataclass(frozen=True)
class Level:
    latest: float
    baseline: float | None
    noise: float | None
    tolerance: float | None  # None for a metric that is not gated, which has no drift either
    drift: float | None


def known_metric(name: str, tolerance: float = DEFAULT_TOLERANCE) -> Metric | None:
    """An import may hold a metric that this version cannot judge."""
    try:
        return metric_named(name, tolerance)
    except TokenrigError:
        return None


def gated_metrics(series: Series, tolerance: float | None = None) -> dict[str, Metric]:
    """`tolerance` replaces each one's own."""
    own = series.tolerances
    metrics = (known_metric(name, tolerance or own[name]) for name in series.metric_names if name in own)
    return {metric.name: metric for metric in metrics if metric}


def levels(series: Series) -> dict[str, Level]:
    baseline, measured, gated = series.baseline(), series.serving(), gated_metrics(series)
    found = {}
    for name in series.metric_names:
        latest = values_of(series.entries, name)[-1]
        if metric := gated.get(name) or known_metric(name):
            now = judge(metric, values_of(baseline, name), [latest], may_rerun=False)
            moved = drift(metric, values_of(measured, name)) if name in gated else None
            found[name] = Level(latest, now.baseline, now.noise, metric.tolerance if name in gated else None, moved)
        else:
            found[name] = Level(latest, None, None, None, None)
    return found


def baseline_of(metric: Metric | None, values: list[float]) -> float | None:
    return judge(metric, values, values[-1:], may_rerun=False).baseline if metric and values else None


def level_of(entries: list[Entry], name: str) -> float | None:
    """Their baseline, or while they are too few for one, their median."""
    values = values_of(entries, name)
    return (baseline_of(known_metric(name), values) or median(values)) if values else None
