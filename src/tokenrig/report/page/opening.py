"""The top of the page: the verdict, what casts doubt on it, and a few figures."""

import re

from tokenrig.analysis.distribution import Figures
from tokenrig.report.figures import EXIT_STYLES, figure, latency, percent, value_at, why_partial
from tokenrig.report.page.frame import Cell, Opening
from tokenrig.report.page.runs import LATENCIES, Shown
from tokenrig.wording import first_few, load_label

_MOST_NAMED = 5


def opening_of(runs: list[Shown], comparison: Figures | None) -> Opening:
    if comparison:
        inner = comparison["comparison"]
        verdict = _verdict(comparison)
        sides = [(side.upper(), inner[side]["label"]) for side in "ab"]
        return Opening("Comparison", "B against A", verdict, _flags(runs), remarks=sides)
    if len(runs) != 1:
        failed = sum(run.summary["verdict"]["exit_code"] != 0 for run in runs)
        text = f"{failed} of {len(runs)} runs did not pass." if failed else f"None of the {len(runs)} runs failed."
        sound = all(stage["valid"] for run in runs for stage in run.stages)
        verdict = Cell(text, tone="bad" if failed else "good" if sound else "warn")
        remarks = [(run.label, run.summary["verdict"]["text"]) for run in runs]
        return Opening("Runs", "side by side", verdict, _flags(runs), remarks=remarks)
    (run,) = runs
    summary = run.summary
    subject = " at ".join(filter(None, (summary["model"], summary["url"])))
    opening = Opening("Search" if "search" in summary else "Run", subject, _verdict(summary), _flags(runs))
    if opening.verdict.tone == "good" and not all(stage["valid"] for stage in run.stages):
        opening.verdict.tone = "warn"
    if (best := run.best_stage()) is not None:
        opening.figures = _figures(run.stages[best])
        opening.figures_note = _why_shown(run, best)
    opening.remarks = _diagnosis(run)
    return opening


def _verdict(summary: Figures) -> Cell:
    first, *rest = re.split(r"(?<=\.) (?=[A-Z])", summary["verdict"]["text"], maxsplit=1)
    return Cell(first, "".join(rest), EXIT_STYLES.get(summary["verdict"]["exit_code"], "warn"))


def _flags(runs: list[Shown]) -> list[Cell]:
    flags = []
    if simulated := [run for run in runs if run.summary["simulated"]]:
        which = "These numbers" if len(simulated) == len(runs) else f"The numbers of {_labels(simulated)}"
        flags.append(Cell("SIMULATED", f"{which} come from the simulator, not from a real engine.", "warn"))
    if invalid := [run.name(f"stage {n}") for run in runs for n, s in enumerate(run.stages, 1) if not s["valid"]]:
        which = first_few(invalid, _MOST_NAMED)
        text = f"The client distorted {which}, so those numbers are not the server's. See the findings."
        flags.append(Cell("INVALID", text, "bad"))
    flags += [Cell("PARTIAL", run.name(why_partial(run.summary)), "bad") for run in runs if not run.summary["complete"]]
    return flags


def _labels(runs: list[Shown]) -> str:
    return first_few(list(dict.fromkeys(run.label for run in runs)), _MOST_NAMED)


def _why_shown(run: Shown, index: int) -> str:
    stage = run.stages[index]
    text = f"At {load_label(stage['load'])}"
    if not (stage["valid"] and stage["complete"]):
        return f"{text}, {'a partial' if stage['valid'] else 'an invalid'} stage"
    if "search" in run.summary:
        return f"{text}, the highest load that passed"
    if len(run.stages) == 1:
        return text
    if run.passed(index):
        return f"{text}, the most throughput within the limits"
    sound = all(each["valid"] and each["complete"] for each in run.stages)
    return f"{text}, the most throughput" + ("" if sound else " of any valid, complete stage")


def _figures(stage: Figures) -> list[tuple[str, Cell]]:
    requests = f"{figure(stage['requests_per_s'])} requests/s"
    if speed := stage["output_tokens_per_s"]:
        figures = [("Output tokens/s", Cell(f"{speed:,.0f}" if speed >= 100 else figure(speed), requests))]
    else:
        figures = [("Requests/s", Cell(figure(stage["requests_per_s"])))]
    for key in ("ttft_ms", "tpot_ms", "e2e_ms"):
        if stage[key]["count"]:
            median, tail = latency(stage[key]["p50"]), latency(stage[key]["p99"])
            figures.append((LATENCIES[key][1], Cell(median, f"median; p99 {tail}")))
    if (good := value_at(stage, "goodput", "share")) is not None:
        figures.append(("Goodput", Cell(percent(good), "of requests met every limit")))
    if (cost := stage.get("cost_per_million_output_tokens")) is not None:
        figures.append(("Cost", Cell(figure(cost), "per million output tokens")))
    return figures


def _diagnosis(run: Shown) -> list[tuple[str, str]]:
    index = run.telling_stage()
    diagnosis = None if index is None else run.stages[index].get("diagnosis")
    if index is None or not diagnosis or diagnosis["text"] in run.summary["verdict"]["text"]:
        return []
    return [(f"Diagnosis at {load_label(run.stages[index]['load'])}", f"{diagnosis['text']}.")]
