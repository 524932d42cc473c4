"""Whether the server's prefix cache served what the workload meant it to, no more and no less."""

from collections.abc import Iterator

import numpy as np

from tokenrig.analysis.distribution import Figures
from tokenrig.analysis.samples import Samples
from tokenrig.record.model import Finding, Manifest

USUAL_TEMPLATE_TOKENS = 64
_BLOCK_TOKENS = 16
_COLD_SLACK = 0.01
_WARM_SLACK = 0.1


def cache_findings(manifest: Manifest, samples: Samples, figures: Figures) -> Iterator[Finding]:
    yield from _repeats(manifest, samples)
    ok = samples.succeeded
    served, intended = figures["cached_share"], figures["intended_cached_share"] or 0
    from_replies = served is not None
    if not from_replies and figures["input_tokens"]:
        served = figures.get("server", {}).get("prefix_hit_share")
    if served is None:
        if intended > _WARM_SLACK:
            yield Finding(
                "cache_unreported",
                f"The workload repeats {intended:.0%} of prompt tokens, but the server does not say what it cached.",
                "Start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report.",
            )
        return
    requests, prompts = ok["call"].size, figures["input_tokens"]
    template = manifest.client.get("template_tokens")
    # Media, tool definitions and the template are tokens that the workload cannot count, though it may repeat them.
    uncounted = ok["input_tokens"] - ok["requested_input_tokens"]
    unavoidable = np.fmax(USUAL_TEMPLATE_TOKENS if template is None else template, uncounted) + _BLOCK_TOKENS
    if intended:
        # A server may also keep the reply that a later turn carries.
        replies = np.nan_to_num(ok["output_tokens"]).mean() * (ok["call"] > 0).sum()
        excess = served - intended - (unavoidable.sum() + replies) / prompts
    elif not from_replies:
        excess = served - unavoidable.sum() / prompts
    else:
        excess = np.maximum(np.nan_to_num(ok["cached_tokens"]) - unavoidable, 0).sum() / prompts
    meant = f"where the workload intends {intended:.0%}" if intended else "in a workload meant to be cold"
    seen = f"The prefix cache served {served:.0%} of prompt tokens, {meant}."
    if excess > (_WARM_SLACK if intended else _COLD_SLACK):
        has_data = manifest.client.get("has_data")
        fix = (
            "Text from --data is sent as it is, so add --reset-cache" if has_data else "Leave out --salt if you gave it"
        )
        yield Finding(
            "warm_cache", seen, f"TTFT and throughput look better than they are. {fix}, or restart the server."
        )
    elif intended - served > _WARM_SLACK + _BLOCK_TOKENS * requests / prompts:
        yield Finding(
            "cache_misses",
            seen,
            "Check that prefix caching is on, that the prefixes fit in the KV cache, and that a router keeps a prefix "
            "on one replica. Requests that start together with the first of their prefix also miss.",
        )


def _repeats(manifest: Manifest, samples: Samples) -> Iterator[Finding]:
    size = manifest.client.get("distinct_conversations")
    begun = int(samples.every["conversation"].max(initial=-1)) + 1
    if size and begun > size:
        yield Finding(
            "workload_repeats",
            f"The stage began {begun:,} conversations, and the workload starts to repeat after {size:,}.",
            "A prefix cache may serve the repeats. To avoid that, give more data or a shorter stage.",
        )
