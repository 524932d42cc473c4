"""inference-perf's stages as a plan's."""

from statistics import fmean
from typing import Any

from tokenrig.compat.inference_perf.config import Config, Stage
from tokenrig.errors import TokenrigError
from tokenrig.plan.distribution import Within
from tokenrig.plan.values import MAX_CONCURRENCY, MAX_REQUESTS
from tokenrig.plan.workload import MAX_TURNS
from tokenrig.workload.draws import draw_count

PROBE_S = 5
_TURN_DRAWS = 1000


def load_keys(config: Config, workload: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """A sweep becomes its probe alone, since its other stages depend on the server."""
    load, data = config.load, config.data
    if not (load.stages or load.sweep):
        raise TokenrigError("load.stages: is missing; give stages, or load.sweep")
    if (load.type == "trace_session_replay") != data.type.endswith("_trace_replay"):
        raise TokenrigError("load.type: trace_session_replay and the OTel or Weka data types go together; use both")
    if load.type == "trace_replay" and not (data.trace and (load.trace or data.trace).file == data.trace.file):
        raise TokenrigError("load.trace: times and lengths come from one file; name it in data.trace too")
    if load.type == "trace_session_replay" and len(load.stages) > 1:
        notes.append("load.stages: every stage starts again at the first session, so a server may have cached it")
    if load.type in ("constant", "poisson") and "turns" in workload:
        notes.append("load.stages: conversations arrive at rate / mean turns, and a turn follows the reply before it")
    stages = load.stages
    if load.sweep:
        stages = [Stage(rate=load.sweep.num_requests / PROBE_S, duration=PROBE_S)]
    turns = mean_turns(workload)
    keys: dict[str, Any] = {"stages": [stage_keys(config, stage, turns) for stage in stages]}
    if len(stages) > 1 or load.sweep:
        prometheus = config.metrics and config.metrics.type == "prometheus" and config.metrics.prometheus
        by_stage = config.report.prometheus and config.report.prometheus.per_stage
        keys["pause"] = max(load.interval, prometheus.scrape_interval if prometheus and by_stage else 0)
    return keys


def mean_turns(workload: dict[str, Any]) -> float:
    try:
        turns = Within(1, MAX_TURNS).read(workload.get("turns", 1))
    except ValueError as error:
        raise TokenrigError(f"turns_per_conversation: {error}") from None
    return fmean(draw_count(turns, 0, "turns", index) for index in range(_TURN_DRAWS))


def stage_keys(config: Config, stage: Stage, turns: float) -> dict[str, Any]:
    if config.load.type == "trace_replay":
        return {"speedup": 1}
    if config.load.type == "trace_session_replay":
        return _sessions(config, stage)
    if stage.concurrency_level:
        replay = config.data.conversation_replay if config.data.type == "conversation_replay" else None
        # Each conversation's turns are serial, so there can be no more requests in flight than conversations.
        level = min(stage.concurrency_level, replay.num_conversations) if replay else stage.concurrency_level
        return {"concurrency": level, "requests": stage.num_requests}
    assert stage.rate
    assert stage.duration
    # Their `constant` is our default: exponential gaps that add up to the duration.
    if turns == 1:
        return {"rate": stage.rate, "duration": stage.duration}
    requests = int(min(stage.rate * stage.duration, MAX_REQUESTS + 1))
    return {"rate": float(f"{stage.rate / turns:.4g}"), "requests": max(requests, 1)}


def _sessions(config: Config, stage: Stage) -> dict[str, Any]:
    block = getattr(config.data, config.data.type)
    count = stage.num_sessions or block.duplicate_sessions_target
    keys: dict[str, Any] = {"rate": stage.session_rate, "arrival": "constant"} if stage.session_rate else {}
    if stage.concurrent_sessions or not keys:
        keys["concurrency"] = stage.concurrent_sessions or count or MAX_CONCURRENCY
    keys |= {"conversations": count} if count else {"passes": 1}
    return keys | ({"duration": stage.timeout, "at_deadline": "cancel"} if stage.timeout else {})
