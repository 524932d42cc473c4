"""The final report for a terminal, from summary.json alone. Its colours are for the caller to strip."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from tokenrig.report.breakdown import breakdown_blocks
from tokenrig.report.figures import (
    OUTCOMES,
    SIMULATED,
    Figures,
    checked_value,
    count,
    figure,
    milliseconds,
    per_success,
    stage_mark,
    unsuccessful,
    why_partial,
)
from tokenrig.report.grid import grid, row_numbers
from tokenrig.report.search import trial_lines
from tokenrig.report.server import server_block
from tokenrig.report.text import WIDTH, clean, paragraph, styled, wrapped
from tokenrig.report.throughput import throughput_blocks
from tokenrig.report.transfer import transfer_blocks

_LATENCIES = {"TTFT": "ttft_ms", "TPOT": "tpot_ms", "ITL": "itl_ms", "e2e": "e2e_ms"}
_MESSAGE_LIMIT = 300


def final_report(summary: Figures, folder: Path) -> str:
    stages = summary["stages"]
    blocks = [
        list(_heading(summary)),
        _results(summary) if stages else [],
        _delivery(stages) if stages else [],
        server_block(stages),
        *transfer_blocks(summary),
        *throughput_blocks(summary),
        *breakdown_blocks(stages),
        _section("Requests that did not succeed", _unsuccessful(summary)),
        _section("Trials", trial_lines(summary)) if "search" in summary else _section("Checks", _checks(stages)),
        _section("Findings", _findings(summary)),
        # The folder is never wrapped, so that it can be copied.
        [*_verdict(summary), f"Saved in {clean(folder, 5000)}"],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _section(title: str, lines: Iterator[str]) -> list[str]:
    body = list(lines)
    return [styled(title, "bold"), *body] if body else []


def _heading(summary: Figures) -> Iterator[str]:
    server = " at ".join(clean(summary[key], _MESSAGE_LIMIT) for key in ("model", "url") if summary[key])
    if server:
        yield from paragraph(server, "bold")
    if summary["simulated"]:
        yield from paragraph(SIMULATED, "warn", "SIMULATED: ")
    if not summary["complete"]:
        yield from paragraph(why_partial(summary), "bad", "PARTIAL: ")
    if invalid := [number for number, stage in enumerate(summary["stages"], 1) if not stage["valid"]]:
        text = f"The client distorted {_stages(invalid)}, so those numbers are not the server's. See the findings."
        yield from paragraph(text, "bad", "INVALID: ")


def _loads(stages: list[Figures]) -> dict[str, list[str]]:
    columns = row_numbers(len(stages))
    for heading, key in (("rate", "rate"), ("speed", "speedup"), ("conc", "concurrency")):
        values = [stage["load"].get(key) for stage in stages]
        if any(values):
            columns[heading] = [f"{v:g}" if v and len(f"{v:g}") <= 6 else figure(v) for v in values]
    return columns


def _percentiles(stages: list[Figures], key: str, *names: str) -> dict[str, list[str]]:
    return {name: [milliseconds(stage[key][name]) for stage in stages] for name in names}


def _results(summary: Figures) -> list[str]:
    stages = summary["stages"]
    requests = {
        "ok": [count(stage["requests"]["succeeded"]) for stage in stages],
        "failed": [count(stage["requests"]["failed"]) for stage in stages],
    }
    rates = {
        "req/s": [figure(stage["requests_per_s"]) for stage in stages],
        "tok/s": [figure(stage["output_tokens_per_s"]) for stage in stages],
    }
    groups = [("stage", _loads(stages)), ("requests", requests), ("output", rates)]
    groups += [(f"{name} ms", _percentiles(stages, key, "p50", "p99")) for name, key in _LATENCIES.items()]
    marks = [f" {stage_mark(summary, index)}".rstrip() for index in range(len(stages))]
    lines = grid(groups, WIDTH - max(map(len, marks)))
    return lines[:2] + [styled(row + mark, "bad") if mark else row for row, mark in zip(lines[2:], marks, strict=True)]


def _delivery(stages: list[Figures]) -> list[str]:
    """What was really sent and delivered, and how well the client kept up."""

    def column(value: Callable[[Figures], float | None], write: Callable[[float | None], str] = figure) -> list[str]:
        return [write(value(stage)) for stage in stages]

    def mean(key: str) -> list[str]:
        return column(lambda stage: per_success(stage, key), _mean)

    # The rate counts conversations, which are requests only while each makes one call.
    begun = "conv/s" if any(stage.get("conversations") for stage in stages) else "sent/s"
    achieved = {
        "secs": column(lambda stage: stage["duration_s"]),
        begun: column(lambda stage: stage["achieved"]["rate"]),
        "conc": column(lambda stage: stage["achieved"]["mean_concurrency"]),
    }
    groups = [
        ("stage", _loads(stages)),
        ("achieved", achieved),
        ("input tokens", {"asked": mean("requested_input_tokens"), "got": mean("input_tokens")}),
        ("output tokens", {"asked": mean("requested_output_tokens"), "got": mean("output_tokens")}),
        ("timing error", {"bound ms": column(lambda stage: stage["timing_error_ms"], milliseconds)}),
        ("send lag ms", _percentiles(stages, "send_lag_ms", "p50", "p99")),
    ]
    return grid(groups)


def _mean(tokens: float | None) -> str:
    return count(int(tokens)) if tokens is not None and tokens == int(tokens) else figure(tokens)


def _unsuccessful(summary: Figures) -> Iterator[str]:
    parts = [("warm-up", summary["warmup"])] if summary["warmup"] else []
    parts += [(f"stage {number}", stage) for number, stage in enumerate(summary["stages"], 1)]
    for name, part in parts:
        for number, outcome, kind, example in unsuccessful(part):
            text = f"{number:,} {outcome}" + (f" ({kind})" if kind else "")
            yield from paragraph(f"{text}: {clean(example, _MESSAGE_LIMIT)}" if example else text, None, f"  {name}: ")


def _checks(stages: list[Figures]) -> Iterator[str]:
    results = defaultdict(list)
    for number, stage in enumerate(stages, 1):
        for check in stage["checks"]:
            results[check["check"], check["passed"]].append((number, check["value"]))
    texts = list(dict.fromkeys(text for text, _ in results))
    size = max((len(OUTCOMES[passed][0]) for _, passed in results), default=0)
    for text in texts:
        for passed, (word, style) in OUTCOMES.items():
            if seen := results.get((text, passed)):
                values = ", ".join(f"{checked_value(text, value)} in stage {number}" for number, value in seen)
                first, *rest = wrapped(f"{text}: {values}", WIDTH, " " * (size + 4))
                yield f"  {styled(word.ljust(size), style)}  {first.lstrip()}"
                yield from rest


def _findings(summary: Figures) -> Iterator[str]:
    """Each kind once, with what the first stage to have it saw. Those that invalidate a stage come first."""
    kinds: dict[tuple[bool, str, str], list[tuple[int, str]]] = defaultdict(list)
    for number, stage in enumerate(summary["stages"], 1):
        for finding in stage["findings"]:
            key = (not finding.get("invalidates"), finding["kind"], finding["advice"])
            kinds[key].append((number, finding["seen"]))
    for (harmless, _, advice), sightings in sorted(kinds.items(), key=lambda item: item[0][0]):
        (number, seen), numbers = sightings[0], sorted({number for number, _ in sightings})
        if len({seen for _, seen in sightings}) == 1:
            text = f"{_stages(numbers).capitalize()}: {seen}"
        else:
            text = f"Stage {number}: {seen}" + (f" Likewise in {_stages(numbers[1:])}." if numbers[1:] else "")
        yield from paragraph(text if harmless else f"INVALID. {text}", None if harmless else "bad", "  - ")
        yield from paragraph(advice, "dim", "    ")
    for finding in summary["findings"]:
        yield from paragraph(finding["seen"], None, "  - ")
        yield from paragraph(finding["advice"], "dim", "    ")


def _stages(numbers: list[int]) -> str:
    """Such as "stage 2" or "stages 1-3, 5"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"stage {spans}" if len(numbers) == 1 else f"stages {spans}"


def _verdict(summary: Figures) -> list[str]:
    verdict = summary["verdict"]
    sound = all(stage["valid"] for stage in summary["stages"])
    return paragraph(verdict["text"], "bad" if verdict["exit_code"] else "good" if sound else "warn")
