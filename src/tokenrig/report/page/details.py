"""The charts that come from records: distributions, the time line and the waterfall."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenrig.analysis import charts
from tokenrig.analysis.distribution import Floats
from tokenrig.analysis.server import series as server_series
from tokenrig.record.model import WARMUP
from tokenrig.report.page.curves import checks_of, spans_decades
from tokenrig.report.page.frame import COLORS, Chart, Section, View, color, numbers
from tokenrig.report.page.runs import LATENCIES, Shown
from tokenrig.wording import load_label

# These bound the size of the page.
_MOST_STAGES = 120
_MOST_ROWS = 150
_STEPS = 240


@dataclass
class _Stage:
    run: Shown
    index: int
    sent: int
    percentiles: dict[str, Floats]
    timeline: dict[str, Floats]
    waterfall: charts.Requests


def detail_sections(runs: list[Shown]) -> list[Section]:
    stages = [stage for run in runs for stage in _read(run, max(1, _MOST_STAGES // len(runs)))]
    total = sum(len(run.stages) for run in runs)
    note = f" {len(stages)} of the {total} stages are drawn." if len(stages) < total else ""
    timelines = [_timeline(run, own) for run in runs if (own := [s for s in stages if s.run is run and s.timeline])]
    waterfalls = [_waterfall(stage) for stage in stages if stage.sent]
    return [
        Section("Distributions", f"The share of samples at or under each time.{note}", _distributions(runs, stages)),
        Section("Time line", f"What the client saw and what the server reported, on one clock.{note}", timelines),
        Section("Requests", f"One bar for each request, in order of arrival.{note}", waterfalls),
    ]


def _read(run: Shown, most: int) -> Iterator[_Stage]:
    records, figures = [stage for stage in run.stored.stages if stage.index != WARMUP], run.stages
    whole_s = sum(stage["duration_s"] or 0 for stage in figures) or 1
    for index in map(int, charts.evenly(range(len(figures)), most)):
        batches = run.stored.batches(records[index].index, charts.COLUMNS)
        requests = charts.read_requests(batches, figures[index]["itl_ms"]["count"])
        sent = requests.start.size
        steps = max(4, min(sent // 2, round(_STEPS * (figures[index]["duration_s"] or 0) / whole_s)))
        drawn = charts.percentiles(requests), charts.timeline(requests, steps), charts.waterfall(requests, _MOST_ROWS)
        yield _Stage(run, index, sent, *drawn)


def _distributions(runs: list[Shown], stages: list[_Stage]) -> list[View]:
    groups: dict[str, list[_Stage]] = {}
    for number, stage in enumerate(stage for stage in stages if stage.percentiles):
        load = load_label(stage.run.stages[stage.index]["load"])
        groups.setdefault(str(number // COLORS) if stage.run.alone else load, []).append(stage)
    views = []
    for load, group in groups.items():
        label = f"stages {group[0].index + 1} to {group[-1].index + 1}" if runs[0].alone else load
        drawn = [_distribution(runs, group, key) for key in LATENCIES if any(key in s.percentiles for s in group)]
        sampled = any(stage.run.stages[stage.index]["itl_ms"]["count"] > charts.MOST_GAPS for stage in group)
        note = f"Gaps are drawn from a random sample of about {charts.MOST_GAPS:,} in a stage." if sampled else ""
        views.append(View(drawn, label, note))
    return views


def _distribution(runs: list[Shown], stages: list[_Stage], key: str) -> Chart:
    series: list[Chart] = [
        {
            "name": _name(stage),
            "dash": not stage.run.stages[stage.index]["valid"],
            "color": color(number) if stage.run.alone else stage.run.color,
            "x": numbers(stage.percentiles[key], 4),
            "y": numbers(charts.PERCENTS),
        }
        for number, stage in enumerate(stages)
        if key in stage.percentiles
    ]
    limits = [{"x": c.limit, "label": c.text, "color": "bad"} for c in checks_of(runs) if c.path[0] == key]
    log = spans_decades([x for each in series for x in each["x"] if x])
    panel = {"y": {"unit": "%"}, "series": series}
    return {
        "title": LATENCIES[key][1],
        "x": {"title": "ms", "log": log, "tight": True},
        "panels": [panel],
        "lines": limits,
    }


def _name(stage: _Stage) -> str:
    name = stage.run.stage_name(stage.index) if stage.run.alone else stage.run.group
    return name if stage.run.stages[stage.index]["valid"] else f"{name} (invalid)"


def _timeline(run: Shown, stages: list[_Stage]) -> View:
    server = charts.server_timeline(server_series(run.stored.server_samples()), 2 * _STEPS)

    def seen(key: str, name: str, number: int) -> list[Chart]:
        x: list[float | None] = []
        y: list[float | None] = []
        for line in (stage.timeline for stage in stages if key in stage.timeline):
            known = line[key] > 0 if key == "failed" else ~np.isnan(line[key])
            x += [*numbers(line["at"][known], 7), None]
            y += [*numbers(line[key][known], 4), None]
        style = {"color": "bad", "points": "cross"} if key == "failed" else {"color": color(number), "small": True}
        return [{"name": name, "x": x, "y": y} | style] if any(value is not None for value in y) else []

    def reported(key: str, name: str, number: int, scale: float = 1) -> list[Chart]:
        if key not in server:
            return []
        times, values = server[key]
        return [{"name": name, "color": color(number), "x": numbers(times, 7), "y": numbers(values * scale, 4)}]

    wait = "ttft" if any("ttft_mean" in stage.timeline for stage in stages) else "e2e"
    panels = {
        "Requests": seen("in_flight", "in flight", 0)
        + reported("running", "running on the server", 2)
        + reported("waiting", "queued on the server", 1),
        "Output tokens/s": seen("output_tokens_per_s", "received", 0),
        f"{LATENCIES[f'{wait}_ms'][1]}, ms": seen(f"{wait}_mean", "mean", 0) + seen(f"{wait}_max", "slowest", 3),
        "Server, % in use": reported("kv_usage", "KV cache", 2, 100) + reported("gpu_util", "GPU", 4, 100),
        "Power, W": reported("power_w", "all GPUs", 4),
        "Failed requests": seen("failed", "in each step", 0),
    }
    bands = [
        {
            "from": float(stage.waterfall.start.min()),
            "to": float(stage.timeline["at"][-1] * 1.5 - stage.timeline["at"][-2] / 2),
            "label": load_label(run.stages[stage.index]["load"]),
        }
        for stage in stages
    ]
    chart = {
        "x": {"title": "seconds since the run began"},
        "panels": [{"title": title, "y": {}, "series": series} for title, series in panels.items() if series],
        "bands": bands,
    }
    note = "A request's tokens are spread evenly from its first to its last; its latency is drawn where it began."
    return View([chart], run.label, note)


def _waterfall(stage: _Stage) -> View:
    rows = stage.waterfall
    zero, place = np.nanmin(rows.origin), np.arange(1, rows.start.size + 1)
    ok = rows.succeeded > 0
    final = np.where(ok, rows.last, rows.end)
    spans = {
        ("held by the cap", "muted"): (rows.origin, rows.start),
        ("waiting for output", color(1)): (rows.start, np.fmin(rows.first, final)),
        ("receiving tokens", color(0)): (rows.first, final),
    }
    series: list[Chart] = [
        {"name": name, "color": tint, "from": numbers(begin[kept] - zero, 7), "x": numbers(end[kept] - zero, 7)}
        | {"y": place[kept].tolist()}
        for (name, tint), (begin, end) in spans.items()
        if (kept := end > begin).any()
    ]
    for name, tint, kept in (("failed", "bad", rows.failed > 0), ("cancelled", "muted", ~ok & (rows.failed == 0))):
        if kept.any():
            at = numbers(np.fmax(rows.end, rows.start)[kept] - zero, 7)
            series.append({"name": name, "color": tint, "points": "cross", "x": at, "y": place[kept].tolist()})
    note = ""
    if place.size < stage.sent:
        note = f"A sample of {place.size} of the {stage.sent:,} requests, evenly spaced"
        note += ", with failures favoured." if rows.failed.any() else "."
    chart = {
        "x": {"title": "seconds since its first request"},
        "panels": [{"y": {"rows": True}, "series": series}],
        "height": int(min(480, 120 + 12 * place.size)),
    }
    return View([chart], stage.run.stage_name(stage.index), note, opens=stage.index == stage.run.telling_stage())
