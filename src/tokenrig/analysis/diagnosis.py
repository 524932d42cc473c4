"""What limits a stage, with the evidence. docs/diagnosis.md gives the rules."""

from collections.abc import Iterator

from tokenrig.analysis.distribution import Figures, ratio
from tokenrig.analysis.occupancy import NOTICEABLE_MS, Wait, prefill_stalls, rising_latency, stream_ceiling
from tokenrig.analysis.samples import Samples
from tokenrig.record.model import Finding, Manifest, StageRecord

Cause = tuple[Finding, str]  # with a clause that names it

_QUEUE_SHARE_OF_TTFT = 0.25
_WAITING_SHARE = 0.2
_PREEMPTED_SHARE = 0.005
_FULL_CACHE = 0.97
_POOR_TTFT_MS = 2000
_POOR_GOODPUT = 0.9
# Causes come before their symptoms: a full cache makes a queue, and a queue makes latency rise.
_ORDER = ("kv_pressure", "queueing", "clumped_tokens", "cache_misses", "prefill_stalls", "unsettled")
_OBSERVED = {
    "clumped_tokens": "tokens arrive in clumps, as they do through a buffering proxy",
    "cache_misses": "the prefix cache misses prompts that the workload repeats",
}


def diagnose(
    manifest: Manifest, stage: StageRecord, samples: Samples, figures: Figures
) -> tuple[Figures, list[Finding]]:
    """The stage's `diagnosis`, and the findings to add. `figures` has its other findings and its checks."""
    if own := [finding["kind"] for finding in figures["findings"] if finding.get("invalidates")]:
        return {"limit": own[0], "text": "the client distorted the stage, so its figures are not the server's"}, []
    if not figures["requests"]["succeeded"]:
        return {"limit": "unknown", "text": "no request succeeded"}, []
    clauses = {f["kind"]: _OBSERVED[f["kind"]] for f in figures["findings"] if f["kind"] in _OBSERVED}
    ceiling, wait = stream_ceiling(samples.succeeded)
    slots = _slots(manifest, figures, ceiling if wait else None)
    causes = [
        *_kv_pressure(figures, slots),
        *_queueing(manifest, figures, slots, ceiling, wait),
        *(() if "clumped_tokens" in clauses else _stalls(samples, figures)),
        *_unsettled(stage, samples, figures),
    ]
    clauses |= {finding.kind: clause for finding, clause in causes}
    failed = [check["check"] for check in figures["checks"] if check["passed"] is False]
    # A queue delays the first token only, so it cannot be why later ones were too slow.
    if failed and all(text.startswith(("itl", "tpot", "output_tokens_per_s_per_user")) for text in failed):
        clauses.pop("queueing", None)
    limit = next((kind for kind in _ORDER if kind in clauses), None)
    diagnosis = {"limit": limit, "text": clauses[limit]} if limit else _without_cause(figures, ceiling, bool(failed))
    return diagnosis, [finding for finding, _ in causes]


def _gauge(figures: Figures, name: str, statistic: str) -> float | None:
    value: float | None = ((figures.get("server") or {}).get(name) or {}).get(statistic)
    return value


def _server(figures: Figures, name: str) -> float | None:
    value: float | None = (figures.get("server") or {}).get(name)
    return value


def _server_wait_ms(figures: Figures) -> float | None:
    """The mean time in the server's queue: its own figure, or else by Little's law from the queue's length."""
    if (reported := _server(figures, "queue_time_ms")) is not None:
        return reported
    seconds = ratio(_gauge(figures, "waiting", "mean"), figures["requests_per_s"])
    return None if seconds is None else seconds * 1000


def _server_queues(figures: Figures) -> bool:
    if _server(figures, "queue_time_ms") is None and (_server(figures, "waiting_share") or 0) < _WAITING_SHARE:
        return False
    first_output_ms = figures["ttft_ms"]["mean"] or (figures["e2e_ms"]["mean"] or 0) / 2
    # Even an idle batching engine keeps a new request until its step ends.
    steps_ms = 2 * (figures["itl_ms"]["p50"] or 0)
    return (_server_wait_ms(figures) or 0) > max(NOTICEABLE_MS, steps_ms, _QUEUE_SHARE_OF_TTFT * first_output_ms)


def _slots(manifest: Manifest, figures: Figures, ceiling: int | None) -> int | None:
    """The number of requests that the server runs at once, where that is what the others waited for."""
    most, usual = _gauge(figures, "running", "max"), _server(figures, "running_when_waiting")
    if stated := manifest.server.get("slots"):
        return int(stated) if stated in (usual, ceiling) else None
    if not most or usual != most or _cache_is_full(figures) or _server(figures, "preemptions"):
        return None
    return int(most) if ceiling == most or (_server(figures, "waiting_share") or 0) >= 0.5 else None


def _cache_is_full(figures: Figures) -> bool:
    """Whether it had no room for one more request like those running."""
    used, running = _gauge(figures, "kv_usage", "max"), _gauge(figures, "running", "max")
    return bool(used and running and used * (1 + 1 / running) >= _FULL_CACHE)


def _kv_pressure(figures: Figures, slots: int | None) -> Iterator[Cause]:
    preemptions, used = _server(figures, "preemptions") or 0, _gauge(figures, "kv_usage", "max")
    peak = "" if used is None else f" The KV cache was up to {used:.0%} full."
    if preemptions > _PREEMPTED_SHARE * figures["requests"]["succeeded"]:
        seen = f"The server preempted running requests {preemptions:,.0f} times.{peak}"
        clause = "the KV cache is full, so the server preempts requests"
    elif _cache_is_full(figures) and _server_queues(figures) and not slots:
        seen = f"Requests queued while the server had no room for another.{peak}"
        clause = "requests wait for room in the KV cache"
    else:
        return
    advice = "Give the KV cache more memory or a smaller data type, or run fewer or shorter requests at once."
    yield Finding("kv_pressure", seen, advice), clause


def _queueing(
    manifest: Manifest, figures: Figures, slots: int | None, ceiling: int | None, wait: Wait | None
) -> Iterator[Cause]:
    seen = []
    if _server_queues(figures):
        longest = _gauge(figures, "waiting", "max")
        length = f", which held up to {longest:,.0f}" if longest else ""
        seen.append(f"Requests spent {_server_wait_ms(figures):,.0f} ms on average in the server's queue{length}.")
    if wait:
        seen.append(
            f"No more than {ceiling:,} streamed at once; the {wait.share:.0%} of requests sent beyond that had a "
            f"mean TTFT of {wait.ttft_ms:,.0f} ms, against {wait.others_ttft_ms:,.0f} ms for the rest."
        )
    elif slots and seen:
        seen.append(f"The number running stayed at {slots:,}.")
    if not seen:
        return
    advice = "Lower the load, or add capacity."
    if slots:
        clause = "requests queue for " + (
            f"one of the server's {slots:,} slots" if slots > 1 else "the server's only slot"
        )
        setting = "--parallel in llama.cpp" if manifest.server.get("slots") else "--max-num-seqs in vLLM"
        advice = f"Let the server run more requests at once ({setting}), add a replica, or lower the load."
    elif wait:
        clause = f"requests queue, and no more than {ceiling:,} stream at once"
    else:
        clause = "requests wait in the server's queue"
    yield Finding("queueing", " ".join(seen), advice), clause


def _stalls(samples: Samples, figures: Figures) -> Iterator[Cause]:
    if stalls := prefill_stalls(samples.succeeded, figures["itl_ms"]):
        seen = (
            f"{stalls.share:.0%} of streams paused for about {stalls.gap_ms:,.0f} ms while the server read another "
            f"request's prompt ({stalls.prompt_tokens:,.0f} tokens on average). The median gap is "
            f"{figures['itl_ms']['p50']:,.1f} ms, and longer ones add {stalls.lost_share:.0%} of the streaming time."
        )
        advice = "Read prompts in smaller chunks (--max-num-batched-tokens in vLLM), or on separate prefill workers."
        yield Finding("prefill_stalls", seen, advice), "long prompts stall the replies that are streaming"


def _unsettled(stage: StageRecord, samples: Samples, figures: Figures) -> Iterator[Cause]:
    if trend := rising_latency(stage, samples.succeeded, figures):
        seen = (
            f"The median {trend.name} rose through the stage, from {trend.first_ms:,.0f} ms in the first fifth "
            f"to {trend.last_ms:,.0f} ms in the last."
        )
        advice = "The percentiles depend on the stage's length. Lower the load, or run longer to see if it settles."
        yield Finding("unsettled", seen, advice), "latency keeps rising through the stage"


def _without_cause(figures: Figures, ceiling: int | None, check_failed: bool) -> Figures:
    if symptom := "a check failed" if check_failed else _symptom(figures):
        return {"limit": "unknown", "text": f"{symptom}, and the evidence does not show why"}
    ttft, peak = figures["ttft_ms"], figures["achieved"]["peak_concurrency"] or 0
    all_streamed_at_once = 1 < peak <= (ceiling or 0)
    none_waited = ttft["count"] > 1 and ttft["p90"] <= 2 * ttft["min"] + NOTICEABLE_MS
    if _server_wait_ms(figures) is not None or all_streamed_at_once or none_waited:
        return {"limit": "none", "text": "requests did not queue, and no other limit showed"}
    return {"limit": "unknown", "text": "without the server's metrics, a queue cannot be ruled out"}


def _symptom(figures: Figures) -> str | None:
    ttft, gaps, good = figures["ttft_ms"], figures["itl_ms"], (figures.get("goodput") or {}).get("share")
    if figures["requests"]["failed"]:
        return "requests failed"
    if good is not None and good < _POOR_GOODPUT:
        return "requests miss the goodput limits"
    if ttft["count"] and (ttft["p50"] > _POOR_TTFT_MS or ttft["p90"] > 3 * ttft["p50"] + 10 * NOTICEABLE_MS):
        return "first tokens are slow"
    if gaps["count"] and gaps["p99"] > 10 * gaps["p50"] + 10 * NOTICEABLE_MS:
        return "streams pause"
    return None
