"""Terminal tables of results by workload, model, target and turn, and of the prefix cache."""

from collections.abc import Iterator

from tokenrig.report.figures import Figures, count, figure, latency, milliseconds, per_success, percent
from tokenrig.report.grid import grid
from tokenrig.report.text import clean

_MOST_ROWS = 12
_NAME_COLUMNS = 16
_URL_COLUMNS = 60


def breakdown_blocks(stages: list[Figures]) -> Iterator[list[str]]:
    for label in ("workload", "model", "target", "turn"):
        rows = [(number, *row) for number, stage in enumerate(stages, 1) for row in _groups(stage, label)]
        if rows:
            yield _table(label, rows)
    yield list(_conversations(stages))
    yield list(_cache(stages))


def _groups(stage: Figures, label: str) -> list[tuple[str, Figures]]:
    found = stage.get(f"by_{label}") or {}
    if label != "turn":
        return list(found.items())
    turns = [(str(turn), group) for turn, group in enumerate(found, 1) if any(group["requests"].values())]
    return turns if len(turns) <= _MOST_ROWS else turns[: _MOST_ROWS - 1] + turns[-1:]


def _shown(label: str, name: str) -> str:
    return clean(name.removeprefix("http://"), _URL_COLUMNS) if label == "target" else clean(name, _NAME_COLUMNS)


def _table(label: str, rows: list[tuple[int, str, Figures]]) -> list[str]:
    numbers, names, groups = zip(*rows, strict=True)

    def each(key: str) -> list[str]:
        return [figure(per_success(group, key)) for group in groups]

    def percentiles(key: str) -> dict[str, list[str]]:
        return {name: [milliseconds(group[key][name]) for group in groups] for name in ("p50", "p99")}

    counts = {word: [count(g["requests"][key]) for g in groups] for word, key in (("ok", "succeeded"), ("failed",) * 2)}
    return grid(
        [
            ("", {"#": list(map(str, numbers)), label: [_shown(label, name) for name in names]}),
            ("requests", counts),
            ("tokens each", {"in": each("input_tokens"), "out": each("output_tokens")}),
            ("", {"cached": [percent(group["cached_share"]) for group in groups]}),
            ("TTFT ms", percentiles("ttft_ms")),
            ("TPOT ms", percentiles("tpot_ms")),
            ("e2e ms", percentiles("e2e_ms")),
        ],
    )


def _conversations(stages: list[Figures]) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        if whole := stage.get("conversations"):
            times = ", ".join(f"{name} {latency(whole['latency_ms'][name])}" for name in ("p50", "p99"))
            yield f"Conversations in stage {number}: {whole['completed']:,} of {whole['begun']:,} completed; {times}"


def _cache(stages: list[Figures]) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        if intended := stage.get("intended_cached_share"):
            share = stage["cached_share"]
            if share is None:
                share = stage.get("server", {}).get("prefix_hit_share")
            served = "not reported" if share is None else f"{percent(share)} served"
            yield f"Prefix cache in stage {number}: {percent(intended)} of prompt tokens intended, {served}"
