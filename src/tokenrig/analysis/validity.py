"""Whether the client distorted a stage. Every finding from here makes the stage invalid."""

from collections.abc import Iterator

import numpy as np

from tokenrig.analysis.distribution import Figures, describe, to_ms
from tokenrig.analysis.metrics import is_open_loop
from tokenrig.analysis.samples import CLIENT_RESOURCES, Samples
from tokenrig.analysis.timing_error import overstatements
from tokenrig.record.model import Finding, Manifest, StageRecord

# A limit in milliseconds counts only when it is also this share of the figure that it affects.
_MATERIAL_SHARE = 0.05
_STALL_MS = 250
_TIMING_ERROR_MS = 1
_SEND_LAG_MS = 10
_BEHIND_SCHEDULE_MS = 50
_CLOCK_STEP_MS = 1
_UNSENT_SHARE = 0.01


def distortions(manifest: Manifest, stage: StageRecord, samples: Samples, figures: Figures) -> list[Finding]:
    relief = _relief(manifest, figures)
    return [
        *_broken_client(manifest, stage, figures),
        *_rate_not_offered(samples, stage, figures, relief),
        *_late_sends(figures, relief),
        *_late_reads(samples, figures, relief),
    ]


def cap_was_reached(samples: Samples, figures: Figures) -> bool:
    cap = figures["load"].get("concurrency")
    # A conversation holds its slot through a pause, when it has no request in flight.
    pauses = "conversations" in figures
    return cap is not None and bool(
        samples.held_back or pauses or (figures["achieved"]["peak_concurrency"] or 0) >= cap
    )


def never_begun(samples: Samples, figures: Figures) -> int:
    """Requests of conversations that did not start, as opposed to later turns that were left out."""
    return int(figures["requests"]["unsent"] - samples.statuses["unsent"])


def _relief(manifest: Manifest, figures: Figures) -> str:
    workers = figures["client"]["workers"] or manifest.client.get("workers") or 1
    cpus = int(manifest.machine.get("cpus") or 0)
    has_spare_slots = figures["load"].get("concurrency", cpus) > workers
    if cpus > workers and has_spare_slots:
        return f"Use more workers (--workers {min(cpus, 2 * workers)}), and keep other programs off the client's cores."
    return "Give the client more cores, keep other programs off them, or lower the load."


def _material(error_ms: float | None, floor_ms: float, figure_ms: float | None) -> bool:
    return error_ms is not None and error_ms > max(floor_ms, _MATERIAL_SHARE * (figure_ms or 0))


def _broken_client(manifest: Manifest, stage: StageRecord, figures: Figures) -> Iterator[Finding]:
    if dead := [worker for worker in stage.workers if worker.died is not None]:
        yield Finding(
            "worker_died",
            "; ".join(f"Worker {worker.worker} died: {worker.died}" for worker in dead),
            "Check whether the client ran out of memory or was killed, and run again.",
        )
    if (stall_ms := figures["client"]["longest_stall_ms"] or 0) > _STALL_MS:
        yield Finding(
            "worker_stalled",
            f"A worker did not run for {stall_ms:,.0f} ms; the limit is {_STALL_MS} ms.",
            "Look for what paused the client (a CPU quota, swapping, other programs), and run again.",
        )
    step_ms = to_ms(max((abs(worker.clock_step_ns) for worker in stage.workers), default=0))
    if step_ms > _CLOCK_STEP_MS and manifest.client.get("stamps") == "kernel":
        yield Finding(
            "clock_stepped",
            f"The wall clock, which kernel stamps are on, jumped by {step_ms:,.1f} ms.",
            "Run again once the clock has settled, or set load.stamps to user.",
        )
    if exhausted := figures["failures"].get(CLIENT_RESOURCES):
        yield Finding(
            CLIENT_RESOURCES,
            f"The client ran out of descriptors or ports for {exhausted['count']:,} of its requests.",
            "Raise `ulimit -n`, widen the range of local ports, or cap the load with --concurrency.",
        )


def _rate_not_offered(samples: Samples, stage: StageRecord, figures: Figures, relief: str) -> Iterator[Finding]:
    if not is_open_loop(figures["load"]):
        return
    unsent, scheduled = never_begun(samples, figures), figures["requests"]["scheduled"]
    # Send lag leaves out the wait for a cap, so this is how far the client alone stretched the schedule.
    due = samples.sent["due_ns"][samples.sent["call"] == 0] - stage.start_ns
    ready = due + np.nan_to_num(samples.sent["send_lag_ns"][samples.sent["call"] == 0])
    planned_ms, taken_ms = to_ms(np.nanmax(due, initial=0)), to_ms(np.nanmax(ready, initial=0))
    if figures["complete"] and not cap_was_reached(samples, figures) and unsent > max(1, _UNSENT_SHARE * scheduled):
        evidence = f"{unsent:,} of {scheduled:,} requests were never sent"
    elif _material(taken_ms - planned_ms, _BEHIND_SCHEDULE_MS, planned_ms):
        evidence = f"it took {taken_ms / 1000:,.2f} s to send what was due in {planned_ms / 1000:,.2f} s"
    else:
        return
    load = f"{rate:g} requests/s" if (rate := figures["load"].get("rate")) else "the trace's load"
    yield Finding("rate_not_offered", f"The client could not offer {load}: {evidence}.", relief)


def _late_sends(figures: Figures, relief: str) -> Iterator[Finding]:
    lag_ms, e2e_ms = figures["send_lag_ms"]["p99"], figures["e2e_ms"]["p50"]
    if e2e_ms is not None and _material(lag_ms, _SEND_LAG_MS, e2e_ms):
        seen = f"Requests left up to {lag_ms:,.1f} ms late (p99), against a median latency of {e2e_ms:,.1f} ms."
        yield Finding("send_lag", seen, relief)


def _late_reads(samples: Samples, figures: Figures, relief: str) -> Iterator[Finding]:
    first = describe(samples.succeeded["first_error"])["p99"]
    later = samples.later_errors.describe()["p99"]
    streamed = figures["ttft_ms"]["count"] > 0
    for events, error_ms, name, figure_ms in (
        ("First tokens", first, "median TTFT", figures["ttft_ms"]["p50"])
        if streamed
        else ("Replies", first, "median latency", figures["e2e_ms"]["p50"]),
        ("Later tokens", later, "typical gap", samples.gaps.median_above_zero_ms()),
    ):
        # With no gap above zero every reply came in one piece, and the first event's bound covers it.
        if figure_ms is not None and _material(error_ms, _TIMING_ERROR_MS, figure_ms):
            seen = (
                f"{events} may be timed up to {error_ms:,.1f} ms late (p99), against a {name} of {figure_ms:,.1f} ms."
            )
            yield Finding("timing_error", seen, relief)
            return
    # Under 1% of the events can be late, and still be the very ones that a tail percentile lands on.
    material = [each for each in overstatements(samples) if _material(each.by_ms, _TIMING_ERROR_MS, each.figure_ms)]
    if material:
        by_ms, figure_ms, name = max(material)
        seen = f"Late reads may have added up to {by_ms:,.1f} ms to the {name} of {figure_ms:,.1f} ms."
        yield Finding("timing_error", seen, relief)
