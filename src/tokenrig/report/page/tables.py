"""The sections that are tables and lists."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from tokenrig.analysis.distribution import Figures
from tokenrig.plan.checks import parse_check
from tokenrig.report.command import compare_command, hides_secrets, repeat_command
from tokenrig.report.figures import (
    OUTCOMES,
    check_outcome,
    figure,
    milliseconds,
    per_success,
    percent,
    stage_mark,
    unsuccessful,
    value_at,
)
from tokenrig.report.grid import Groups, rows_of
from tokenrig.report.page.frame import Cell, Section, Table
from tokenrig.report.page.runs import LATENCIES, Shown
from tokenrig.report.throughput import hardware_line, throughput_groups
from tokenrig.wording import first_few

_MOST_ROWS = 1000


def _stages(runs: list[Shown]) -> Iterator[tuple[Shown, int, Figures]]:
    return ((run, index, stage) for run in runs for index, stage in enumerate(run.stages))


def stage_section(runs: list[Shown]) -> Section:
    stages = [stage for _, _, stage in _stages(runs)]
    latencies = [key for key in LATENCIES if any(stage[key]["count"] for stage in stages)]
    columns = [("", "Stage"), ("", ""), ("Requests", "ok"), ("Requests", "failed")]
    columns += [("Throughput", "req/s"), ("Throughput", "tok/s"), *_latency_columns(latencies)]
    rows = [
        [
            Cell(run.stage_name(index)),
            _state(run, index),
            *_counts(stage),
            *(Cell(figure(stage[key])) for key in ("requests_per_s", "output_tokens_per_s")),
            *_latency_cells(stage, latencies),
        ]
        for run, index, stage in _stages(runs)
    ]
    note = "Tok/s counts output tokens."
    if any(cell.note for row in rows for cell in row[2:]):
        note += " Under a percentile is its 95% interval; ? marks an end that needs a longer run."
    return Section("Stages", note, table=Table(columns, rows, words=(0, 1)))


def stage_table(runs: list[Shown], groups: Groups) -> Table:
    """`groups` has a row for each stage of each run."""
    names = [run.stage_name(index) for run, index, _ in _stages(runs)]
    columns = [("", "Stage"), *((title[0].upper() + title[1:], heading) for title, own in groups for heading in own)]
    return Table(columns, [list(map(Cell, (name, *row))) for name, row in zip(names, rows_of(groups), strict=True)])


def throughput_section(runs: list[Shown]) -> Section:
    groups = throughput_groups([stage for _, _, stage in _stages(runs)])
    hardware = dict.fromkeys(f" {run.name(line)}." for run in runs if (line := hardware_line(run.summary)))
    note = "Steady figures leave out the time in which the load builds up and drains." + "".join(hardware)
    return Section("Throughput", note, table=stage_table(runs, groups) if groups else None)


def _state(run: Shown, index: int) -> Cell:
    stage = run.stages[index]
    if mark := stage_mark(run.summary, index):
        return Cell("FAIL", mark, "bad") if run.passed(index) is False else Cell(mark, tone="warn")
    if not (stage["checks"] or "search" in run.summary):
        return Cell("")
    word, tone = OUTCOMES[run.passed(index)]
    return Cell(word, tone=tone)


def _counts(part: Figures) -> list[Cell]:
    succeeded, failed = part["requests"]["succeeded"], part["requests"]["failed"]
    return [Cell(f"{succeeded:,}"), Cell(f"{failed:,}", tone="bad" if failed else "")]


def _latency_columns(keys: list[str]) -> list[tuple[str, str]]:
    return [(f"{LATENCIES[key][0]}, ms", name) for key in keys for name in ("p50", "p99")]


def _latency_cells(part: Figures, keys: list[str]) -> Iterator[Cell]:
    broken = {parse_check(check["check"]).path for check in part.get("checks", ()) if check["passed"] is False}
    for key in keys:
        for name in ("p50", "p99"):
            ends = value_at(part, "intervals", key, name) or ()
            known = any(end is not None for end in ends)
            note = "\N{EN DASH}".join("?" if end is None else milliseconds(end) for end in ends) if known else ""
            yield Cell(milliseconds(part[key][name]), note, "bad" if (key, name) in broken else "")


def check_section(runs: list[Shown]) -> Section:
    texts = list(dict.fromkeys(check["check"] for _, _, stage in _stages(runs) for check in stage["checks"]))
    rows = []
    for run, index, stage in _stages(runs):
        if cells := {check["check"]: _checked(run, index, check) for check in stage["checks"]}:
            diagnosis = Cell((stage.get("diagnosis") or {}).get("text", "-"))
            rows.append([Cell(run.stage_name(index)), *(cells.get(text, Cell("-")) for text in texts), diagnosis])
    columns = [("", name) for name in ("Stage", *texts, "Diagnosis")]
    return Section("Checks", table=Table(columns, rows, words=tuple(range(len(columns)))))


def _checked(run: Shown, index: int, check: Figures) -> Cell:
    passed, value = check_outcome(run.summary, index, check)
    word, tone = OUTCOMES[passed]
    return Cell(f"{word}: {value}", tone=tone)


def breakdown_sections(runs: list[Shown]) -> Iterator[Section]:
    latencies = ["ttft_ms", "tpot_ms", "e2e_ms"]
    for label in ("workload", "model", "target", "turn"):
        columns = [("", "Stage"), ("", label.capitalize()), ("Requests", "ok"), ("Requests", "failed")]
        columns += [("Tokens each", "in"), ("Tokens each", "out"), ("", "cached"), *_latency_columns(latencies)]
        groups = [
            (run.stage_name(index), str(name), group)
            for run, index, stage in _stages(runs)
            if (found := stage.get(f"by_{label}"))
            for name, group in (enumerate(found, 1) if label == "turn" else found.items())
        ]
        rows = [
            [
                *map(Cell, (stage, name)),
                *_counts(group),
                *(Cell(figure(per_success(group, key))) for key in ("input_tokens", "output_tokens")),
                Cell(percent(group["cached_share"])),
                *_latency_cells(group, latencies),
            ]
            for stage, name, group in groups[:_MOST_ROWS]
        ]
        note = f"The first {len(rows):,} of {len(groups):,} rows; summary.json has all." if groups[_MOST_ROWS:] else ""
        yield Section(f"By {label}", note, table=Table(columns, rows, words=(0, 1)))


def failure_section(runs: list[Shown]) -> Section:
    parts = [(run.name("warm-up"), run.summary["warmup"]) for run in runs if run.summary["warmup"]]
    parts += [(run.stage_name(index), stage) for run, index, stage in _stages(runs)]
    items = [
        (Cell(f"{count:,} {outcome}" + (kind and f": {kind}"), example[:2000], "bad" * (outcome == "failed")), name)
        for name, part in parts
        for count, outcome, kind, example in unsuccessful(part)
    ]
    return Section("Failures", "Each kind in each stage, with its first message.", items=items)


def finding_section(runs: list[Shown]) -> Section:
    """Each kind once, in the words of the first stage to have it. Those that invalidate a stage come first."""
    kinds: dict[tuple[bool, str, str], list[tuple[str, str]]] = {}
    sightings = [(run.name(f"stage {n + 1}"), each) for run, n, stage in _stages(runs) for each in stage["findings"]]
    sightings += [("" if run.alone else run.label, each) for run in runs for each in run.summary["findings"]]
    for where, finding in sightings:
        key = (not finding.get("invalidates"), finding["kind"], finding["advice"])
        kinds.setdefault(key, []).append((where, finding["seen"]))
    items = []
    for (harmless, kind, advice), ((where, seen), *others) in sorted(kinds.items(), key=lambda item: item[0][0]):
        also = first_few([place for place, _ in others], 8)
        text = (f"In {where}: {seen}" if where else seen) + (f" Likewise in {also}." if also else "")
        tag = kind.replace("_", " ")
        items.append((Cell(tag, text) if harmless else Cell(f"INVALID: {tag}", text, "bad"), advice))
    return Section("Findings", items=items)


def setup_section(runs: list[Shown]) -> Section:
    facts = [dict(_facts(run)) for run in runs]
    rows = [
        [Cell(name), *(Cell(each.get(name, "-")) for each in facts)]
        for name in dict.fromkeys(name for each in facts for name in each)
    ]
    columns = [("", ""), *(("", "" if run.alone else run.group) for run in runs)]
    return Section("Set-up", table=Table(columns, rows, words=tuple(range(len(columns))), prose=True))


def _facts(run: Shown) -> Iterator[tuple[str, str]]:
    manifest = run.manifest
    yield "Started", manifest.started_at[:19].replace("T", " ") + " UTC"
    yield "tokenrig", manifest.tokenrig
    server = dict(manifest.server)
    if deployment := server.pop("deployment", None):
        yield "Deployment", ", ".join(filter(None, (deployment["engine"], deployment["transfer"])))
        if cards := deployment.get("gpus"):
            yield "GPUs", ", ".join(card["name"] for card in cards)
        for process in deployment["processes"]:
            settings = (f"{name}={shlex.quote(value)}" for name, value in process["env"].items())
            yield process["name"], " ".join((*settings, shlex.join(process["command"])))
    parts = {"Server": server, "Workload": manifest.plan.get("workload", {})}
    for title, part in (parts | {"Client": manifest.client, "Machine": manifest.machine}).items():
        known = {key.replace("_", " "): value for key, value in part.items() if value not in (None, [], {})}
        yield title, " \N{MIDDLE DOT} ".join(f"{key}: {setting(value)}" for key, value in known.items()) or "-"


def setting(value: Any) -> str:
    return "-" if value is None else (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:500]


def command_section(runs: list[Shown], comparison: Figures | None) -> Section:
    secrets = "Secrets were not stored: fill in each <hidden>. "
    if comparison and comparison["mode"] == "paired" and len(runs) == 2:
        a, b = (run.manifest.plan for run in runs)
        note = secrets * (hides_secrets(a) or hides_secrets(b))
        return Section("Repeat", commands=[("", compare_command(a, b, comparison["tolerance"]), note)])
    commands = []
    for run in runs:
        plan = run.manifest.plan
        note = f"The prompts' words came from the salt {run.manifest.salt}. Give it as --salt to send the same words,"
        note += " which the server may have cached."
        if hides_secrets(plan):
            note = secrets + note
        command = repeat_command(plan, "search" if "search" in run.summary else "run")
        commands.append(("" if run.alone else run.group, command, note))
    return Section("Repeat", commands=commands)
