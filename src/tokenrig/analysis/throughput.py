"""Useful work and its price: goodput, the steady window, tokens for each user and GPU, cost and energy."""

from typing import Any

import numpy as np

from tokenrig.analysis.distribution import Figures, ratio, total
from tokenrig.analysis.metrics import is_open_loop
from tokenrig.analysis.samples import Columns, Mask, Samples
from tokenrig.errors import TokenrigError
from tokenrig.plan.checks import parse_request_limit
from tokenrig.record.model import StageRecord

_STRAGGLER = 1.5  # times the median latency
_LEAST_STEADY_SHARE = 0.1


def throughput(plan: dict[str, Any], stage: StageRecord, samples: Samples, figures: Figures) -> Figures:
    limits = plan.get("goodput")
    return {
        **({"goodput": _goodput(limits, samples.succeeded, figures)} if limits else {}),
        "steady": _steady(stage, samples, figures),
        "output_tokens_per_s_per_user": ratio(1000, figures["tpot_ms"]["mean"]),
        **_economics(plan.get("hardware") or {}, figures),
    }


def _goodput(limits: list[str], ok: Columns, figures: Figures) -> Figures:
    finished = figures["requests"]["succeeded"] + figures["requests"]["failed"]
    met = {text: _meeting(text, ok) for text in limits}
    shares = {text: None if rows is None else ratio(int(rows.sum()), finished) for text, rows in met.items()}
    known = [rows for rows in met.values() if rows is not None]
    if len(known) < len(met):
        return {"share": None, "requests_per_s": None, "output_tokens_per_s": None, "limits": shares}
    good = np.logical_and.reduce(known)
    return {
        "share": ratio(int(good.sum()), finished),
        "requests_per_s": ratio(int(good.sum()), figures["duration_s"]),
        "output_tokens_per_s": ratio(total(ok["output_tokens"][good]), figures["duration_s"]),
        "limits": shares,
    }


def _meeting(text: str, ok: Columns) -> Mask | None:
    """Which successes met the limit; None if any of them was not measured."""
    try:
        limit = parse_request_limit(text)
    except ValueError as error:
        raise TokenrigError(f"the run's goodput limit {text!r} cannot be read: {error}") from None
    name = limit.path[0].removesuffix("_ms")
    values = ok[name] / 1e6
    if name == "tpot":  # a reply of one event or one token kept nobody waiting between tokens
        values[(ok["first_ns"] == ok["last_ns"]) | (ok["output_tokens"] <= 1)] = 0
    elif name == "ttfa":  # a stream with nothing but reasoning never answered
        values[np.isnan(values) & ~np.isnan(ok["ttft"])] = np.inf
    if np.isnan(values).any():
        return None
    return values < limit.limit if limit.comparison == "<" else values <= limit.limit


def _steady(stage: StageRecord, samples: Samples, figures: Figures) -> Figures | None:
    ok, sent = samples.succeeded, samples.sent
    if not (ok["end_ns"].size and figures["duration_s"]):
        return None
    first_wave = ok["start_ns"] <= ok["end_ns"].min()
    lives = ok["end_ns"][first_wave] - ok["start_ns"][first_wave]
    if not lives.size:
        return None
    settled = ok["end_ns"][first_wave][lives <= _STRAGGLER * np.median(lives)].max()
    start = max(float(settled), stage.start_ns + stage.load.get("ramp", 0) * 1e9)
    # Where conversations are what runs out, later turns are only the tail of the load.
    tails_off = is_open_loop(stage.load) or "conversations" in stage.load
    end = float(np.nanmax(sent["start_ns"][sent["call"] == 0] if tails_off else sent["start_ns"], initial=0))
    ended = (ok["end_ns"] > start) & (ok["end_ns"] <= end)
    seconds = (end - start) / 1e9
    if seconds < _LEAST_STEADY_SHARE * figures["duration_s"] or not ended.any():
        return None
    if figures["output_tokens_per_s"] is None:
        tokens_per_s = None
    elif figures["ttft_ms"]["count"]:
        tokens_per_s = float(samples.tokens_in_time.per_second(np.array([start, end]))[0])
    else:  # whole replies come in lumps, which a bin at the window's edge would split
        tokens_per_s = ratio(total(ok["output_tokens"][ended]), seconds)
    return {
        "start_s": (start - stage.start_ns) / 1e9,
        "end_s": (end - stage.start_ns) / 1e9,
        "requests_per_s": int(ended.sum()) / seconds,
        "output_tokens_per_s": tokens_per_s,
    }


def _economics(hardware: dict[str, Any], figures: Figures) -> Figures:
    server, tokens_per_s = figures.get("server") or {}, figures["output_tokens_per_s"]
    watts = (
        hardware.get("power_w")
        or ratio(server.get("energy_j") or None, figures["duration_s"])
        or (server.get("power_w") or {}).get("mean")
    )
    millions_per_s = ratio(tokens_per_s, 1e6)
    return {
        "output_tokens_per_s_per_gpu": ratio(tokens_per_s, hardware.get("gpus") or server.get("gpus")),
        "cost_per_million_output_tokens": ratio(ratio(hardware.get("price_per_hour"), 3600), millions_per_s),
        "energy_per_million_output_tokens_j": ratio(watts, millions_per_s),
    }
