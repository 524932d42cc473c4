"""A stage's part of llm-d's Benchmark Report 0.2.1."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from uuid import uuid4

import numpy as np

from tokenrig.compat.inference_perf.reports.figures import Samples, latencies, per_second, spread, window
from tokenrig.compat.inference_perf.reports.requests import LATENCIES, Json, Request
from tokenrig.record.model import StageRecord

_PERCENTILES = (0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9)


def new_id(of: str) -> str:
    return f"inference-perf-{of}-{uuid4().hex[:8]}"


def partial_report(requests: Sequence[Request], stage: StageRecord, began: datetime, experiment: str) -> Json:
    done = [request for request in requests if not request.error]
    read, written = [each.input_tokens for each in done], [each.tokens for each in done]
    start, end = (began + timedelta(seconds=at / 1e9) for at in (stage.start_ns, stage.end_ns or stage.start_ns))
    units = {"request_latency": "s", "ttft": "s"}
    aggregate: Json = {
        "requests": {"total": len(requests), "failures": len(requests) - len(done)},
        "latency": {
            key: figures
            for key, name in LATENCIES.items()
            if (figures := _statistic(latencies(done, name), units.get(name, "s/token")))
        },
    }
    if done:
        aggregate["requests"]["input_length"] = _statistic(read, "count")
        aggregate["requests"]["output_length"] = _statistic(written, "count")
        totals = {"input_token": sum(read), "output_token": sum(written), "total_token": sum(read) + sum(written)}
        aggregate["throughput"] = {
            f"{name}_rate": {
                "units": "queries/s" if name == "request" else "tokens/s",
                "mean": per_second(total, window(requests)),
            }
            for name, total in (totals | {"request": len(done)}).items()
        }
    time = {"start": _iso(start), "end": _iso(end), "duration": f"PT{(end - start).total_seconds():.3f}S"}
    return {
        "version": "0.2.1",
        "run": {"uid": new_id(f"stage-{requests[0].stage}"), "eid": experiment, "time": time},
        "results": {"request_performance": {"aggregate": aggregate}},
    }


def _iso(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def _statistic(samples: Samples, units: str) -> Json | None:
    if not (figures := spread(samples, _PERCENTILES)):
        return None
    renamed = {name.replace("median", "p50").replace(".", "p"): value for name, value in figures.items()}
    return {"units": units, **renamed, **({"stddev": float(np.std(samples, ddof=1))} if len(samples) > 1 else {})}
