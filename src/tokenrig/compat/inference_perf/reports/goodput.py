"""The share of successes that met every limit."""

from collections.abc import Sequence

from tokenrig.compat.inference_perf.config import Config
from tokenrig.compat.inference_perf.reports.figures import per_second, window
from tokenrig.compat.inference_perf.reports.requests import LATENCIES, Json, Request


def goodput(config: Config, successes: Sequence[Request]) -> Json | None:
    given = (config.report.goodput.constraints if config.report.goodput else {}) | config.api.slo_seconds()
    if not given or not successes:
        return None
    met = {
        name: [(value := request.latency(name)) is not None and value <= limit for request in successes]
        for name, limit in given.items()
        if name in LATENCIES.values()
    }
    good = [request for index, request in enumerate(successes) if all(each[index] for each in met.values())]
    seconds = window(successes)
    return {
        "goodput_percentage": 100 * len(good) / len(successes),
        "request_goodput": per_second(len(good), seconds),
        "token_goodput": per_second(sum(request.input_tokens + request.tokens for request in good), seconds),
        "good_requests": len(good),
        "total_requests": len(successes),
        **{f"{name}_attainment_percentage": 100 * sum(each) / len(each) for name, each in met.items()},
    }
