"""Terminal blocks for steady throughput, goodput, cost, the intervals of percentiles, and the diagnosis."""

from collections.abc import Iterator, Mapping

from tokenrig.report.figures import Figures, figure, milliseconds, value_at
from tokenrig.report.grid import grid, row_numbers
from tokenrig.report.text import clean, styled, wrapped

_COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {
    "steady": {"req/s": ("steady", "requests_per_s"), "tok/s": ("steady", "output_tokens_per_s")},
    "goodput": {
        "%": ("goodput", "share"),
        "req/s": ("goodput", "requests_per_s"),
        "tok/s": ("goodput", "output_tokens_per_s"),
    },
    "tok/s each": {"user": ("output_tokens_per_s_per_user",), "GPU": ("output_tokens_per_s_per_gpu",)},
    "per 1M tokens": {"cost": ("cost_per_million_output_tokens",), "joules": ("energy_per_million_output_tokens_j",)},
}


def throughput_blocks(summary: Figures, width: int) -> Iterator[list[str]]:
    stages = summary["stages"]
    numbers = ("stage", row_numbers(len(stages)))
    groups = [(title, cells) for title, columns in _COLUMNS.items() if (cells := _measured(stages, columns))]
    if groups:
        name = (summary.get("hardware") or {}).get("name")
        yield grid([numbers, *groups], width) + (wrapped(f"Hardware: {clean(name, 200)}", width) if name else [])
    yield _intervals(stages, numbers, width)
    yield list(_diagnoses(stages, width))


def _measured(stages: list[Figures], columns: Mapping[str, tuple[str, ...]]) -> dict[str, list[str]]:
    values = {heading: [value_at(stage, *path) for stage in stages] for heading, path in columns.items()}
    return {
        heading: [_share(value) if heading == "%" else figure(value) for value in column]
        for heading, column in values.items()
        if any(value is not None for value in column)
    }


def _share(share: float | None) -> str:
    """Never 100 unless it is."""
    return "-" if share is None else "100" if share == 1 else f"{min(share * 100, 99.9):.1f}"


def _intervals(stages: list[Figures], numbers: tuple[str, dict[str, list[str]]], width: int) -> list[str]:
    groups = []
    for label, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"), ("e2e", "e2e_ms")):
        cells = {p: [_span(value_at(stage, "intervals", key, p)) for stage in stages] for p in ("p50", "p99")}
        if any(cell != "-" for cell in cells["p50"]):
            groups.append((f"{label} ms, 95% interval", cells))
    if not groups:
        return []
    lines = grid([numbers, *groups], width)
    return lines + ([styled("? = too few requests to tell; run longer.", "dim")] if "?" in "".join(lines) else [])


def _span(ends: list[float | None] | None) -> str:
    if not ends or ends == [None, None]:
        return "-"
    return "-".join("?" if end is None else milliseconds(end) for end in ends)


def _diagnoses(stages: list[Figures], width: int) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        if diagnosis := stage.get("diagnosis"):
            prefix = f"{diagnosis['limit']}; " if diagnosis["limit"] in ("none", "unknown") else ""
            yield from wrapped(f"Limit in stage {number}: {prefix}{diagnosis['text']}.", width)
