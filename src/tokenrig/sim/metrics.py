"""The /metrics page, under vLLM's names."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0)


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_SECONDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def lines(self, name: str, labels: str) -> Iterator[str]:
        yield f"# TYPE {name} histogram"
        for bound, count in zip((*_SECONDS, "+Inf"), accumulate(self._counts), strict=True):
            yield f'{name}_bucket{{{labels},le="{bound}"}} {count}'
        yield f"{name}_sum{{{labels}}} {self._sum}"
        yield f"{name}_count{{{labels}}} {sum(self._counts)}"


class Metrics:
    def __init__(self, model: str) -> None:
        escaped = model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        self._labels = f'engine="0",model_name="{escaped}"'
        self.prompt_tokens = self.generation_tokens = self.preemptions = 0
        self.cache_queries = self.cache_hits = 0
        self.finished = Counter({"length": 0, "stop": 0})
        self.faults: Counter[str] = Counter()
        self.ttft, self.itl, self.tpot, self.e2e, self.queue = (Histogram() for _ in range(5))

    def render(self, running: int, waiting: int, kv_usage: float) -> str:
        lines = []
        for kind, name, value in (
            ("gauge", "num_requests_running", running),
            ("gauge", "num_requests_waiting", waiting),
            ("gauge", "kv_cache_usage_perc", kv_usage),
            ("counter", "prompt_tokens_total", self.prompt_tokens),
            ("counter", "generation_tokens_total", self.generation_tokens),
            ("counter", "num_preemptions_total", self.preemptions),
            ("counter", "prefix_cache_queries_total", self.cache_queries),
            ("counter", "prefix_cache_hits_total", self.cache_hits),
        ):
            lines += [f"# TYPE vllm:{name} {kind}", f"vllm:{name}{{{self._labels}}} {value}"]
        for name, label, counts in (
            ("vllm:request_success_total", "finished_reason", self.finished),
            ("tokenrig_sim_faults_total", "kind", self.faults),
        ):
            lines.append(f"# TYPE {name} counter")
            lines += [f'{name}{{{self._labels},{label}="{key}"}} {count}' for key, count in counts.items()]
        for name, histogram in (
            ("time_to_first_token", self.ttft),
            ("inter_token_latency", self.itl),
            ("request_time_per_output_token", self.tpot),
            ("e2e_request_latency", self.e2e),
            ("request_queue_time", self.queue),
        ):
            lines += histogram.lines(f"vllm:{name}_seconds", self._labels)
        return "\n".join(lines) + "\n"
