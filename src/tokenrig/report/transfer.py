"""The KV cache transfer and the output check, as columns and lines that every report shares."""

from collections.abc import Sequence

from tokenrig.report.figures import Figures, count, figure, milliseconds, percent
from tokenrig.report.grid import Groups, grid, row_numbers
from tokenrig.report.text import WIDTH, clean, wrapped

_PROVEN = {True: "yes", False: "NO", None: "unproven"}
_PARTS = ("queue", "prefill", "transfer", "decode", "other")


def transfer_groups(stages: Sequence[Figures]) -> Groups:
    """Empty if no stage has a transfer."""
    transfers = [stage.get("transfer") or {} for stage in stages]
    if not any(transfers):
        return []

    def scaled(key: str, unit: float) -> list[str]:
        return [figure(None if each.get(key) is None else each[key] / unit) for each in transfers]

    moved = {
        "moved": [_PROVEN[each["proven"]] if each else "-" for each in transfers],
        "count": [count(each.get("transfers")) for each in transfers],
        "share": [percent(each.get("share")) for each in transfers],
        "failed": [count(each.get("failed")) for each in transfers],
        "MB": scaled("bytes", 1e6),
        "ms": [milliseconds(each.get("mean_ms")) for each in transfers],
        "GB/s": scaled("bytes_per_s", 1e9),
    }
    split = {part: [milliseconds(each.get("ttft_split_ms", {}).get(part)) for each in transfers] for part in _PARTS}
    backends = ", ".join(sorted({clean(each["backend"], 20) for each in transfers if each.get("backend")}))
    return [("KV transfer" + (f" ({backends})" if backends else ""), moved), ("mean TTFT, ms", split)]


def output_check_lines(summary: Figures) -> list[str]:
    if not (check := summary.get("output_check")):
        return []
    if check["passed"]:
        return [f"Output check: all {len(check['replies'])} replies were right."]
    return [
        f"Output check, {reply['when']} the load: the reply {clean(reply['problem'], 300)}. "
        f'Prompt: "...{clean(reply["prompt"][-60:])}". Reply: "{clean(reply["reply"], 200)}".'
        for reply in check["replies"]
        if reply["problem"]
    ]


def transfer_blocks(summary: Figures) -> list[list[str]]:
    groups = transfer_groups(summary["stages"])
    numbers = ("", row_numbers(len(summary["stages"])))
    checked = [line for text in output_check_lines(summary) for line in wrapped(text, WIDTH, "", "  ")]
    return [grid([numbers, *groups]) if groups else [], checked]
