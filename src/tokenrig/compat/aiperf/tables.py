"""The summary as CSV, and as the console's table."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from tokenrig.compat.aiperf.catalog import METRICS
from tokenrig.compat.aiperf.phase import RANKS, Blocks
from tokenrig.report.text import clean

_CSV_COLUMNS = ("avg", "min", "max", "sum", *(f"p{rank}" for rank in RANKS), "std")
_CONSOLE_COLUMNS = ("avg", "min", "max", "p99", "p90", "p50", "std")
_CONSOLE_TAGS = (
    "time_to_first_token",
    "time_to_second_token",
    "time_to_first_output_token",
    "request_latency",
    "inter_token_latency",
    "output_token_throughput_per_user",
    "e2e_output_token_throughput",
    "output_sequence_length",
    "input_sequence_length",
    "output_token_throughput",
    "request_throughput",
    "request_count",
    "error_request_count",
    "goodput",
)


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    return text.getvalue()


def summary_csv(blocks: Blocks) -> str:
    spread, single = [], []
    for tag, block in sorted(blocks.items()):
        name, unit = METRICS[tag]
        label = name if unit == "requests" else f"{name} ({unit})"
        if "min" in block:
            spread.append([label, *map(block.get, _CSV_COLUMNS)])
        else:
            single.append([label, block["avg"]])
    return csv_text([["Metric", *_CSV_COLUMNS], *spread, [], ["Metric", "Value"], *single])


def console_text(blocks: Blocks, errors: list[dict[str, Any]], simulated: bool) -> str:
    rows = [
        [
            "{} ({})".format(*METRICS[tag]),
            *(f"{blocks[tag][name]:,.2f}" if name in blocks[tag] else "N/A" for name in _CONSOLE_COLUMNS),
        ]
        for tag in _CONSOLE_TAGS
        if tag in blocks
    ]
    text = _boxed("NVIDIA AIPerf | LLM Metrics", ["Metric", *_CONSOLE_COLUMNS], rows)
    if errors:
        rows = [
            [
                *(clean(error["error_details"].get(key, "N/A"), 80) for key in ("code", "type", "message")),
                str(error["count"]),
            ]
            for error in errors[:20]
        ]
        text += _boxed("NVIDIA AIPerf | Error Summary", ["Code", "Type", "Message", "Count"], rows)
    return text + ("Measured by tokenrig" + " on its SIMULATED engine" * simulated + ".\n")


def _boxed(title: str, header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def rule(left: str, fill: str, joint: str, right: str) -> str:
        return left + joint.join(fill * (width + 2) for width in widths) + right

    def line(cells: list[str], bar: str) -> str:
        return bar + "".join(f" {cell:>{width}} {bar}" for cell, width in zip(cells, widths, strict=True))

    top = rule(*"┏━┳┓")
    body = [line(header, "┃"), rule(*"┡━╇┩"), *(line(row, "│") for row in rows), rule(*"└─┴┘")]
    return "\n".join([title.center(len(top)).rstrip(), top, *body, ""])
