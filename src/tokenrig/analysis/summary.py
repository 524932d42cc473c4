"""summary.json, from a stored run alone."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from tokenrig.analysis.diagnosis import diagnose
from tokenrig.analysis.findings import observations
from tokenrig.analysis.metrics import count_requests, load_of, measure
from tokenrig.analysis.samples import COLUMNS, Samples
from tokenrig.analysis.search import with_search
from tokenrig.analysis.server import server_figures
from tokenrig.analysis.throughput import throughput
from tokenrig.analysis.transfer import transfer_figures
from tokenrig.analysis.validity import distortions
from tokenrig.analysis.verdict import KILLED, apply_checks, judge, overruled
from tokenrig.record.model import FORMAT, WARMUP, Finding
from tokenrig.record.reader import StoredRun


def summarize(run: StoredRun, done: Mapping[int, dict[str, Any]] | None = None) -> dict[str, Any]:
    """`done` holds what `summarize_stage` already gave, by stage index."""
    manifest = run.manifest
    began = {stage.index: stage for stage in run.stages}
    warmup = began.pop(WARMUP, None)
    stages = [(done or {}).get(index) or summarize_stage(run, index) for index in began]
    not_run = [load_of(load) for index, load in enumerate(manifest.stages) if index not in began]
    ended = asdict(manifest.end) if manifest.end else {"reason": KILLED, "message": None}
    summary = {
        "format": FORMAT,
        "complete": ended["reason"] == "finished" and not not_run and all(stage["complete"] for stage in stages),
        "simulated": manifest.simulated,
        "ended": ended,
        "model": manifest.server.get("model"),
        "url": manifest.server.get("url"),
        **({"hardware": hardware} if (hardware := manifest.plan.get("hardware")) else {}),
        "findings": [asdict(finding) for finding in manifest.findings],
        "warmup": count_requests(warmup, Samples(run.batches(WARMUP, COLUMNS))) if warmup else None,
        "stages": stages,
        "stages_not_run": not_run,
    }
    if replies := manifest.output_check:
        passed = not any(reply.problem for reply in replies)
        summary["output_check"] = {"passed": passed, "replies": list(map(asdict, replies))}
    if "search" in manifest.plan and not manifest.stages:
        return overruled(with_search(summary, run))
    return summary | {"verdict": judge(summary, manifest.plan)}


def summarize_stage(run: StoredRun, index: int) -> dict[str, Any]:
    manifest, stage = run.manifest, run.stage(index)
    samples = Samples(run.batches(index, COLUMNS), stage.start_ns)
    figures = measure(stage, samples)
    scraped = run.server_samples(index)
    if server := server_figures(stage, scraped):
        figures["server"] = server
    causes = distortions(manifest, stage, samples, figures)
    notes = observations(manifest, samples, figures, valid=not causes)
    transfer, seen = transfer_figures(manifest, stage, scraped, figures)
    if transfer:
        figures["transfer"] = transfer
        notes = [*seen, *notes]
    figures |= throughput(manifest.plan, stage, samples, figures)
    figures["valid"] = not causes
    figures["findings"] = _listed(causes, invalidates=True) + _listed(notes)
    figures["checks"] = apply_checks(manifest.plan.get("checks", []), figures)
    figures["diagnosis"], limits = diagnose(manifest, stage, samples, figures)
    figures["findings"] += _listed(limits)
    return figures


def _listed(findings: list[Finding], invalidates: bool = False) -> list[dict[str, Any]]:
    return [asdict(finding) | {"invalidates": invalidates} for finding in findings]
