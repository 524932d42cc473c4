"""The /metrics page, under vLLM's names."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0)
_BYTES = tuple(2.0**power for power in range(11, 36, 2))


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = _SECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def lines(self, name: str, labels: str) -> Iterator[str]:
        yield f"# TYPE {name} histogram"
        for bound, count in zip((*self._bounds, "+Inf"), accumulate(self._counts), strict=True):
            yield f'{name}_bucket{{{labels},le="{bound}"}} {count}'
        yield f"{name}_sum{{{labels}}} {self._sum}"
        yield f"{name}_count{{{labels}}} {sum(self._counts)}"


class Metrics:
    def __init__(self, model: str, transfers: bool = False) -> None:
        self._transfers = transfers
        escaped = model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        self._labels = f'engine="0",model_name="{escaped}"'
        self.prompt_tokens = self.generation_tokens = self.preemptions = 0
        self.cache_queries = self.cache_hits = 0
        self.finished = Counter({"length": 0, "stop": 0})
        self.faults: Counter[str] = Counter()
        self.ttft, self.itl, self.tpot, self.e2e, self.queue, self.prefill = (Histogram() for _ in range(6))
        self.external_hits = self.failed_transfers = self.expired_leases = 0
        self.transfer_time, self.transfer_bytes = Histogram(), Histogram(_BYTES)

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
            ("counter", "external_prefix_cache_hits_total", self.external_hits),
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
            ("request_prefill_time", self.prefill),
        ):
            lines += histogram.lines(f"vllm:{name}_seconds", self._labels)
        if self._transfers:
            lines += self._transfer_lines()
        return "\n".join(lines) + "\n"

    def _transfer_lines(self) -> Iterator[str]:
        yield from self.transfer_time.lines("vllm:nixl_xfer_time_seconds", self._labels)
        yield from self.transfer_bytes.lines("vllm:nixl_bytes_transferred", self._labels)
        for name, value in (("failed_transfers", self.failed_transfers), ("kv_expired_reqs", self.expired_leases)):
            yield f"# TYPE vllm:nixl_num_{name}_total counter"
            yield f"vllm:nixl_num_{name}_total{{{self._labels}}} {value}"
