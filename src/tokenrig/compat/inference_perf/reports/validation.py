"""validation.json, which carries tokenrig's own findings."""

from collections.abc import Iterable, Iterator

from tokenrig.compat.inference_perf.reports.requests import Json


def note(check: str, message: str, report: str | None = None, *, error: bool = False) -> Json:
    severity = "error" if error else "warning"
    return {"check": f"tokenrig.{check}", "severity": severity, "message": message, "report": report}


def findings(summary: Json, first_stage: int, names: Iterable[str]) -> Iterator[Json]:
    if summary["simulated"]:
        yield note("simulated", "These numbers come from the simulator, not from a real engine.")
    if not summary["complete"]:
        yield note("incomplete", summary["verdict"]["text"], error=True)
    for finding in summary["findings"]:
        yield note(finding["kind"], f"{finding['seen']} {finding['advice']}")
    for number, stage in enumerate(summary["stages"][first_stage:]):
        report = name if (name := f"stage_{number}_lifecycle_metrics.json") in names else None
        for finding in stage["findings"]:
            text = f"Stage {number}: {finding['seen']} {finding['advice']}"
            yield note(finding["kind"], text, report, error=bool(finding.get("invalidates")))
        cancelled, unsent = stage["requests"]["cancelled"], stage["requests"]["unsent"]
        if cancelled or unsent:
            text = f"Stage {number}: {cancelled} cancelled and {unsent} unsent requests are in no request report."
            yield note("left_out", text, report)


def validation(notes: list[Json], names: Iterable[str]) -> Json:
    def group(report: str | None) -> Json:
        own = [each for each in notes if each["report"] == report]
        return {f"{level}s": [each for each in own if each["severity"] == level] for level in ("warning", "error")}

    return {"global": group(None), "reports": {name: group(name) for name in names}}
