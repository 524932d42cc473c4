"""A stage's results by workload, model, target and turn, and for whole conversations."""

import numpy as np

from tokenrig.analysis.distribution import Figures, describe, ratio, total
from tokenrig.analysis.samples import Columns, Mask, Samples

MOST_TURNS = 100


def breakdowns(samples: Samples, seconds: float | None, cut_conversation: int | None) -> Figures:
    """Only the keys that apply to this stage."""
    found: Figures = {}
    for label, codes in samples.labels.items():
        if codes:
            found[f"by_{label}"] = {name: _group(samples, label, codes[name], seconds) for name in sorted(codes)}
    if (turns := int(samples.every["call"].max(initial=0)) + 1) > 1:
        found["by_turn"] = [_group(samples, "call", turn, seconds) for turn in range(min(turns, MOST_TURNS))]
        found["conversations"] = _conversations(samples.every, cut_conversation)
    return found


def cache_shares(ok: Columns, rows: Mask | slice = slice(None)) -> Figures:
    cached, prompts = ok["cached_tokens"][rows], total(ok["input_tokens"][rows])
    # vLLM leaves the count out when it is zero, so one reply that has it shows that the others mean none.
    cached_total = None if np.isnan(cached).all() else int(np.nansum(cached))
    return {
        "cached_tokens": cached_total,
        "cached_share": ratio(cached_total, prompts),
        "intended_cached_share": ratio(total(ok["shared_tokens"][rows]), prompts),
    }


def _group(samples: Samples, column: str, code: int, seconds: float | None) -> Figures:
    ok = samples.succeeded
    rows = ok[column] == code
    outputs = total(ok["output_tokens"][rows])
    failed = samples.every["failed"][samples.every[column] == code]
    return {
        "requests": {"succeeded": int(rows.sum()), "failed": int(failed.sum())},
        **{f"{name}_ms": describe(ok[name][rows]) for name in ("ttft", "tpot", "e2e")},
        "input_tokens": total(ok["input_tokens"][rows]),
        "output_tokens": outputs,
        **cache_shares(ok, rows),
        "requests_per_s": ratio(int(rows.sum()), seconds),
        "output_tokens_per_s": ratio(outputs, seconds),
    }


def _conversations(every: Columns, cut: int | None) -> Figures:
    order = np.argsort(every["conversation"], kind="stable")
    starts = np.flatnonzero(np.diff(every["conversation"][order], prepend=-1))
    whole = np.logical_and.reduceat(every["succeeded"][order] > 0, starts)
    whole &= every["conversation"][order][starts] != cut
    begun = np.logical_or.reduceat(every["unsent"][order] == 0, starts)
    spans = np.fmax.reduceat(every["last_ns"][order], starts) - np.fmin.reduceat(every["origin_ns"][order], starts)
    return {"begun": int(begun.sum()), "completed": int(whole.sum()), "latency_ms": describe(spans[whole])}
