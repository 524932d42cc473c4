"""Latency against throughput, from summaries alone."""

from collections.abc import Iterator

from tokenrig.analysis.distribution import Figures
from tokenrig.plan.checks import STATISTICS, Check, parse_check
from tokenrig.report.figures import STOPPED, figure, latency, stage_mark
from tokenrig.report.page.frame import Chart, Section, View, color, numbers
from tokenrig.report.page.runs import LATENCIES, Shown, offered
from tokenrig.wording import load_label

_TITLES = {key: title for key, (_, title) in LATENCIES.items()} | {"ttfa_ms": "Time to the first answer token"}
_SPEEDS = {"output_tokens_per_s": "output tokens/s", "requests_per_s": "requests/s"}


def checks_of(runs: list[Shown]) -> list[Check]:
    return list(dict.fromkeys(parse_check(text) for run in runs for text in run.manifest.plan.get("checks", [])))


def curve_section(runs: list[Shown]) -> Section:
    stages, checks = [stage for run in runs for stage in run.stages], checks_of(runs)
    speed = "output_tokens_per_s" if any(stage["output_tokens_per_s"] for stage in stages) else "requests_per_s"
    wanted = {"ttft_ms", "tpot_ms", "e2e_ms", *(check.path[0] for check in checks)}
    keys = [key for key in _TITLES if key in wanted and any(stage[key]["count"] for stage in stages)]
    charts = [_chart(runs, key, speed, checks) for key in keys]
    note = "Each point is a stage, labelled with its load. Lower and further right is better."
    if any(run.passed(n) is False or not s["valid"] for run in runs for n, s in enumerate(run.stages)):
        note += " A cross marks a stage that failed, and a ring an invalid one."
    if any(stage_mark(run.summary, n) == STOPPED for run in runs for n in range(len(run.stages))):
        note += " Trials that stopped early are left out, as their figures lack the slowest requests."
    return Section("Latency against throughput", note, [View(charts)] if charts else [])


def _chart(runs: list[Shown], key: str, speed: str, checks: list[Check]) -> Chart:
    own = [check for check in checks if check.path[0] == key]
    wanted = {"p50", *([check.path[1] for check in own] or ["p99"])}
    names = [name for name in STATISTICS if name in wanted]
    series = [_series(run, key, name, speed, names) for run in runs for name in names]
    named = set()
    for each in series:
        if each["name"] in named:
            each["labels"] = []  # a side's rounds lie on top of each other
        named.add(each["name"])
    values = [y for each in series for y in each["y"] if y] + [check.limit for check in own]
    limits = [{"y": check.limit, "label": check.text, "color": "bad"} for check in own]
    return {
        "title": _TITLES[key],
        "x": {"title": _SPEEDS[speed]},
        "panels": [{"y": {"title": "ms", "log": spans_decades(values)}, "series": series, "lines": limits}],
        "lines": list(_speed_lines(runs, speed, checks)),
    }


def spans_decades(values: list[float]) -> bool:
    return bool(values) and max(values) > 30 * min(values) > 0


def _series(run: Shown, key: str, name: str, speed: str, names: list[str]) -> Chart:
    known = [(n, stage) for n, stage in enumerate(run.stages) if None not in (stage[key][name], stage[speed])]
    known = [(n, stage) for n, stage in known if stage_mark(run.summary, n) != STOPPED]
    known.sort(key=lambda pair: offered(pair[1]))
    highest = name == names[-1]
    return {
        "name": name if run.alone else f"{run.group} {name}",
        "color": color(len(names) - 1 - names.index(name)) if run.alone else run.color,
        "dash": not (highest or run.alone),
        "x": numbers(stage[speed] for _, stage in known),
        "y": numbers(stage[key][name] for _, stage in known),
        "marks": ["ring" if not s["valid"] else "cross" if run.passed(n) is False else "dot" for n, s in known],
        "labels": _labels([(s[speed], s[key][name], offered(s)) for _, s in known]) if highest else [],
        "hover": [_hover(run, stage, key, name, speed) for _, stage in known],
    }


def _labels(points: list[tuple[float, float, tuple[float, ...]]]) -> list[str]:
    """Each point's load, unless it would be written over that of a later point."""
    width = max((x for x, _, _ in points), default=0)
    labels, taken = [], list[tuple[float, float]]()
    for x, y, load in reversed(points):
        clear = load and not any(abs(x - u) < 0.07 * width and abs(y - v) < 0.2 * max(y, v) for u, v in taken)
        labels.append(f"{load[0]:.4g}" if clear else "")
        taken += [(x, y)] if clear else []
    return labels[::-1]


def _hover(run: Shown, stage: Figures, key: str, name: str, speed: str) -> str:
    load = run.name(load_label(stage["load"]))
    return f"{load}\n{name} {latency(stage[key][name])}\n{figure(stage[speed])} {_SPEEDS[speed]}"


def _speed_lines(runs: list[Shown], speed: str, checks: list[Check]) -> Iterator[Chart]:
    yield from ({"x": check.limit, "label": check.text, "color": "bad"} for check in checks if check.path == (speed,))
    for run in runs:
        if "search" in run.summary and (best := run.best_stage()) is not None and run.stages[best][speed]:
            label = run.name(f"passes up to {load_label(run.stages[best]['load'])}")
            yield {"x": run.stages[best][speed], "label": label, "color": "good"}
