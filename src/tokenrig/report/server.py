"""The terminal table of what the server said about itself."""

from collections.abc import Callable
from typing import Any

from tokenrig.report.figures import Figures, count, figure, milliseconds, percent, value_at
from tokenrig.report.grid import grid, row_numbers

# For each group, its columns: the keys that lead to the value, and how it is written.
_GROUPS: dict[str, dict[str, tuple[tuple[str, ...], Callable[[Any], str]]]] = {
    "running": {"mean": (("running", "mean"), figure), "max": (("running", "max"), lambda n: count(round(n)))},
    "waiting": {"mean": (("waiting", "mean"), figure), "max": (("waiting", "max"), lambda n: count(round(n)))},
    "queue": {"ms": (("queue_time_ms",), milliseconds)},
    "KV cache": {
        "max": (("kv_usage", "max"), percent),
        "hits": (("prefix_hit_share",), percent),
        "preempted": (("preemptions",), count),
    },
    "drafts": {"kept": (("acceptance_rate",), percent)},
    "GPU": {"busy": (("gpu_util", "mean"), percent), "W": (("power_w", "mean"), figure)},
}


def server_block(stages: list[Figures]) -> list[str]:
    """Only the columns that some stage has."""
    servers = [stage.get("server") or {} for stage in stages]
    groups = []
    for title, columns in _GROUPS.items():
        cells = {heading: [_cell(server, *how) for server in servers] for heading, how in columns.items()}
        if known := {heading: column for heading, column in cells.items() if set(column) != {"-"}}:
            groups.append((title, known))
    if not groups:
        return []
    lines = grid([("server", row_numbers(len(stages))), *groups])
    for number, server in enumerate(servers, 1):
        if server.get("restarts"):
            lines.append(f"In stage {number} the server's counters fell: it restarted, or replicas share its address.")
    return lines


def _cell(server: Figures, keys: tuple[str, ...], write: Callable[[Any], str]) -> str:
    value = value_at(server, *keys)
    return "-" if value is None else write(value)
