"""Steady throughput, goodput and cost for every report; the intervals and the diagnosis for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from tokenrig.report.figures import Figures, figure, milliseconds, percent, value_at
from tokenrig.report.grid import Groups, grid, row_numbers
from tokenrig.report.text import WIDTH, clean, styled, wrapped

_COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {
    "steady": {"req/s": ("steady", "requests_per_s"), "tok/s": ("steady", "output_tokens_per_s")},
    "goodput": {
        "share": ("goodput", "share"),
        "req/s": ("goodput", "requests_per_s"),
        "tok/s": ("goodput", "output_tokens_per_s"),
    },
    "tok/s each": {"user": ("output_tokens_per_s_per_user",), "GPU": ("output_tokens_per_s_per_gpu",)},
    "per 1M output tokens": {
        "cost": ("cost_per_million_output_tokens",),
        "joules": ("energy_per_million_output_tokens_j",),
    },
}


def throughput_groups(stages: Sequence[Figures]) -> Groups:
    """Only the columns that some stage has."""
    return [(title, cells) for title, columns in _COLUMNS.items() if (cells := _measured(stages, columns))]


def hardware_line(summary: Figures) -> str:
    """What the figures for each GPU, the cost and the energy rest on; empty if the plan says nothing."""
    given = summary.get("hardware") or {}
    forms = {"name": "{}", "gpus": "GPUs {}", "price_per_hour": "{:,.10g} an hour", "power_w": "{:,.10g} W"}
    facts = [clean(form.format(given[key]), 200) for key, form in forms.items() if given.get(key) is not None]
    return f"Hardware: {'; '.join(facts)}" if facts else ""


def throughput_blocks(summary: Figures) -> Iterator[list[str]]:
    stages = summary["stages"]
    numbers = ("stage", row_numbers(len(stages)))
    if groups := throughput_groups(stages):
        hardware = hardware_line(summary)
        yield grid([numbers, *groups]) + (wrapped(hardware, WIDTH) if hardware else [])
    yield _intervals(stages, numbers)
    yield list(_diagnoses(stages))


def _measured(stages: Sequence[Figures], columns: Mapping[str, tuple[str, ...]]) -> dict[str, list[str]]:
    values = {heading: [value_at(stage, *path) for stage in stages] for heading, path in columns.items()}
    return {
        heading: [percent(value) if heading == "share" else figure(value) for value in column]
        for heading, column in values.items()
        if any(value is not None for value in column)
    }


def _intervals(stages: list[Figures], numbers: tuple[str, dict[str, list[str]]]) -> list[str]:
    groups = []
    for label, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"), ("e2e", "e2e_ms")):
        cells = {p: [_span(value_at(stage, "intervals", key, p)) for stage in stages] for p in ("p50", "p99")}
        if any(cell != "-" for cell in cells["p50"]):
            groups.append((f"{label} ms, 95% interval", cells))
    if not groups:
        return []
    lines = grid([numbers, *groups])
    return lines + ([styled("? = too few requests to tell; run longer.", "dim")] if "?" in "".join(lines) else [])


def _span(ends: list[float | None] | None) -> str:
    if not ends or ends == [None, None]:
        return "-"
    return "-".join("?" if end is None else milliseconds(end) for end in ends)


def _diagnoses(stages: list[Figures]) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        if diagnosis := stage.get("diagnosis"):
            prefix = f"{diagnosis['limit']}; " if diagnosis["limit"] in ("none", "unknown") else ""
            yield from wrapped(f"Limit in stage {number}: {prefix}{diagnosis['text']}.", WIDTH)
