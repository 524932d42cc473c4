"""`tokenrig workload`'s description, for a terminal."""

from tokenrig.report.figures import Figures, clock, figure, percent
from tokenrig.report.grid import grid
from tokenrig.report.text import WIDTH, paragraph, wrapped

_STATISTICS = ("min", "p50", "mean", "p90", "p99", "max")
_ROWS = {"input_length": "input tokens", "output_length": "output tokens", "calls_per_conversation": "turns"}


def workload_report(described: Figures) -> str:
    def total(key: str) -> str:
        return "not known" if described[key] is None else f"{described[key]:,}"

    span_s = described["span_s"]
    stages = f" in {described['stages']:,} stages" if described["stages"] > 1 else ""
    sampled = " (a sample: how many are sent depends on the server's speed)" if described["sampled"] else ""
    facts = {
        "Requests": total("requests") + stages + sampled,
        "Conversations": total("conversations"),
        "Input tokens": total("input_tokens"),
        "Output tokens": total("output_tokens"),
        "Time span": "set by the server's speed" if span_s is None else _span(span_s),
        "Intended reuse": f"{percent(described['intended_cached_share'])} of prompt tokens",
    }
    for label in ("workload", "model"):
        if shares := described.get(f"by_{label}"):
            facts[f"By {label}"] = ", ".join(f"{name} {requests:,}" for name, requests in shares.items())
    lines = [line for name, text in facts.items() for line in wrapped(text, WIDTH, f"{name:16}")]
    columns = {name: [_length(described[key][name]) for key in _ROWS] for name in _STATISTICS}
    lines += grid([("", {"": list(_ROWS.values())}), ("", columns)])
    for finding in described["findings"]:
        lines += ["", *wrapped(finding["seen"], WIDTH)]
        lines += paragraph(finding["advice"], "dim")
    return "\n".join(lines)


def _span(seconds: float) -> str:
    on_a_clock = f" ({clock(seconds)})" if seconds >= 60 else ""
    return f"{seconds:,.1f} s{on_a_clock} until the last conversation begins"


def _length(value: float | None) -> str:
    return f"{value:,.0f}" if value is not None and (value >= 100 or value == int(value)) else figure(value)
