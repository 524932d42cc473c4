"""Confidence intervals across the repeats of one cell."""

import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from tokenrig.analysis.student import t_quantile
from tokenrig.compat.aiperf.catalog import METRICS
from tokenrig.compat.aiperf.exports import AIPERF_VERSION, write_json
from tokenrig.compat.aiperf.phase import Blocks
from tokenrig.compat.aiperf.tables import csv_text

_COLUMNS = ("mean", "std", "min", "max", "cv", "se", "ci_low", "ci_high", "t_critical", "unit")


def write_aggregate(folder: Path, runs: list[Blocks | str], level: float) -> None:
    """Each run is its metrics, or why it failed."""
    labelled = {f"run_{number:04d}": run for number, run in enumerate(runs, 1)}
    good = {label: run for label, run in labelled.items() if not isinstance(run, str)}
    series = defaultdict(list)
    for blocks in good.values():
        for tag, block in blocks.items():
            for name in (name for name in block if name not in ("unit", "count", "sum")):
                series[tag, name].append(block[name])
    quantiles = {count: t_quantile((1 + level) / 2, count - 1) for count in range(2, len(good) + 1)}
    metrics = {
        f"{tag}_{name}": _interval(values, quantiles.get(len(values))) | {"unit": METRICS[tag][1]}
        for (tag, name), values in series.items()
    }
    metadata = {
        "aggregation_type": "confidence",
        "num_profile_runs": len(runs),
        "num_successful_runs": len(good),
        "failed_runs": [{"label": label, "error": run} for label, run in labelled.items() if label not in good],
        "confidence_level": level,
        "run_labels": list(good),
    }
    folder.mkdir(parents=True, exist_ok=True)
    document = {"schema_version": "1.0", "aiperf_version": AIPERF_VERSION, "metadata": metadata, "metrics": metrics}
    write_json(folder / "profile_export_aiperf_aggregate.json", document)
    rows: list[list[Any]] = [["metric", *_COLUMNS], *([key, *map(row.get, _COLUMNS)] for key, row in metrics.items())]
    rows += [[], ["Aggregation Type", "confidence"], ["Total Runs", len(runs)], ["Successful Runs", len(good)]]
    rows.append(["Confidence Level", str(level)])
    (folder / "profile_export_aiperf_aggregate.csv").write_bytes(csv_text(rows).encode())


def _interval(values: list[float], t: float | None) -> dict[str, Any]:
    """One value says nothing of the spread."""
    mean = statistics.fmean(values)
    figures = dict.fromkeys(_COLUMNS) | {"mean": mean, "min": min(values), "max": max(values)}
    if t is None:
        return figures
    deviation = statistics.stdev(values)
    error = deviation / math.sqrt(len(values))
    bounds = {"ci_low": mean - t * error, "ci_high": mean + t * error, "t_critical": t}
    return figures | bounds | {"std": deviation, "cv": deviation / mean if mean else None, "se": error}
