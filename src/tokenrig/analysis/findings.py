"""What a reader should know about a stage, although the client measured it rightly."""

from collections.abc import Iterator

import numpy as np

from tokenrig.analysis.cache import USUAL_TEMPLATE_TOKENS, cache_findings
from tokenrig.analysis.distribution import Figures
from tokenrig.analysis.metrics import is_open_loop
from tokenrig.analysis.samples import DEADLINE, Samples
from tokenrig.analysis.validity import cap_was_reached, never_begun
from tokenrig.record.model import Finding, Manifest

_SHORT_SHARE = 0.9
_EXACT_PROMPT_SLACK = 0.02
_ESTIMATED_PROMPT_SLACK = 0.15
_TURN_MARKER_TOKENS = 16
_CLUMPED_GAP_MS = 0.1


def observations(manifest: Manifest, samples: Samples, figures: Figures, valid: bool) -> list[Finding]:
    return [
        *_cut_at_deadline(figures),
        *_short_replies(samples),
        *_prompt_length(manifest, samples),
        *_token_counts(figures),
        *cache_findings(manifest, samples, figures),
        # A client that reads late makes clumps of its own, and leaves slots empty.
        *(_clumped_tokens(figures) if valid else ()),
        *(_concurrency(samples, figures) if valid else ()),
    ]


def _cut_at_deadline(figures: Figures) -> Iterator[Finding]:
    if cut := figures["cancellations"].get(DEADLINE):
        tokens = figures["cut_output_tokens"]
        counted = (
            "Their tokens could not be counted, so output throughput is unknown."
            if tokens is None
            else f"The {tokens:,} tokens that they delivered count in throughput."
        )
        yield Finding(
            "cut_at_deadline",
            f"The deadline cut off {cut['count']:,} of {figures['requests']['scheduled']:,} requests. {counted}",
            "The latencies leave them out, which flatters the tail; set at_deadline to wait to include them.",
        )


def _short_replies(samples: Samples) -> Iterator[Finding]:
    got, wanted = samples.succeeded["output_tokens"], samples.succeeded["requested_output_tokens"]
    short = (got < _SHORT_SHARE * wanted) & (got < wanted - 1)
    if short.any():
        yield Finding(
            "short_replies",
            f"{short.sum():,} of {short.size:,} replies were short: "
            f"{got[short].mean():,.0f} tokens on average, of {wanted[short].mean():,.0f} requested.",
            "The server did less work than was asked. Check that it honours ignore_eos and has room in its context.",
        )


def _prompt_length(manifest: Manifest, samples: Samples) -> Iterator[Finding]:
    counted, wanted = samples.succeeded["input_tokens"], samples.succeeded["requested_input_tokens"]
    known = ~np.isnan(counted + wanted)
    if not (known.any() and samples.sources["input"]["server"]) or manifest.client.get("has_media"):
        return
    got, asked = counted[known].mean(), wanted[known].mean()
    estimated = manifest.client.get("prompt_lengths") == "estimated"
    slack = max(2, asked * (_ESTIMATED_PROMPT_SLACK if estimated else _EXACT_PROMPT_SLACK))
    template = max(USUAL_TEMPLATE_TOKENS, manifest.client.get("template_tokens") or 0)
    # Each earlier turn adds markers of its own, and a live reply that may be shorter than was asked for.
    slack += float((samples.succeeded["call"] * (_TURN_MARKER_TOKENS + _shortfall(samples))).mean())
    if not -slack <= got - asked <= slack + template:
        yield Finding(
            "prompt_length",
            f"The server counted {got:,.0f} prompt tokens on average, where {asked:,.0f} were requested.",
            "Give the served model's own tokenizer (--tokenizer), and check that the server does not truncate prompts.",
        )


def _shortfall(samples: Samples) -> float:
    missing = samples.succeeded["requested_output_tokens"] - samples.succeeded["output_tokens"]
    return float(np.abs(np.nan_to_num(missing)).mean())


def _token_counts(figures: Figures) -> Iterator[Finding]:
    succeeded = figures["requests"]["succeeded"]
    inputs, outputs = figures["token_sources"]["input"], figures["token_sources"]["output"]
    if missing := outputs.get("unknown"):
        yield Finding(
            "token_counts_missing",
            f"The server gave no token count for {missing:,} of {succeeded:,} replies, "
            "so they have no TPOT and output throughput is unknown.",
            "Have the server report usage, or give its tokenizer (--tokenizer).",
        )
    local = {
        "replies": outputs.get("tokenizer", 0),
        "prompts": inputs.get("tokenizer", 0) + inputs.get("estimate", 0),
    }
    if which := " and ".join(f"{count:,} {name}" for name, count in local.items() if count):
        yield Finding(
            "token_counts_estimated",
            f"The token counts of {which} are the client's estimates, because the server gave none.",
            "Have the server report usage; its own counts may differ from these.",
        )


def _clumped_tokens(figures: Figures) -> Iterator[Finding]:
    gaps = figures["itl_ms"]
    if gaps["count"] < 3 * figures["ttft_ms"]["count"] or not gaps["count"] or gaps["p50"] >= _CLUMPED_GAP_MS:
        return
    all_at_once = figures["ttft_ms"]["p50"] >= 0.9 * (figures["e2e_ms"]["p50"] or np.inf)
    if all_at_once or gaps["mean"] >= 10 * _CLUMPED_GAP_MS:
        how = "TTFT is nearly the whole latency" if all_at_once else f"the mean is {gaps['mean']:,.1f} ms"
        yield Finding(
            "clumped_tokens",
            f"Tokens arrived in clumps: the median gap is {gaps['p50']:.2f} ms, and {how}.",
            "A proxy may be buffering the stream, or the server sends several events at once. "
            "Users see the same; to time the engine itself, connect to it directly.",
        )


def _concurrency(samples: Samples, figures: Figures) -> Iterator[Finding]:
    wanted, peak = figures["load"].get("concurrency"), figures["achieved"]["peak_concurrency"]
    requests = figures["requests"]
    if not (wanted and peak and figures["complete"]):
        return
    if is_open_loop(figures["load"]):
        if (held := never_begun(samples, figures)) and cap_was_reached(samples, figures):
            yield Finding(
                "held_back",
                f"The cap of {wanted:,} kept {held:,} of {requests['scheduled']:,} requests "
                "from being sent before the deadline.",
                "The server cannot serve this rate within the cap. Lower the rate or raise the cap.",
            )
    elif peak < wanted and "conversations" not in figures:
        few = requests["scheduled"] < wanted
        yield Finding(
            "concurrency_not_reached",
            f"At most {peak:,} requests were in flight, of the {wanted:,} asked for.",
            "Send several times as many requests as the concurrency (--requests)."
            if few
            else "Requests ended before every slot was filled; use longer replies or a longer stage.",
        )
