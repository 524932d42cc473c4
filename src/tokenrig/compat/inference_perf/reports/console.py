"""What is printed: the blocks that scripts cut out, and a table."""

import json
import re

import yaml

from tokenrig.compat.common import show
from tokenrig.compat.inference_perf.reports.requests import Json

_BLOCKS = {
    r"summary_lifecycle_metrics\.json": "SUMMARY",
    r"stage_(\d+)_(?:session_)?lifecycle_metrics\.json": r"STAGE_\1",
    r"inference-perf\.partial\.stage_(\d+)\.yaml": r"PARTIAL_BR_V0_2_STAGE_\1",
}
_LATENCIES = {"TTFT": "time_to_first_token", "TPOT": "time_per_output_token", "Latency": "request_latency"}


def rendered(name: str, report: object) -> str:
    return yaml.safe_dump(report, sort_keys=False) if name.endswith(".yaml") else json.dumps(report, indent=2)


def print_reports(reports: dict[str, Json]) -> None:
    rows = []
    for name, report in reports.items():
        for pattern, marker in _BLOCKS.items():
            if found := re.fullmatch(pattern, name):
                title = found.expand(marker)
                show(f"=== START_{title} ===\n{rendered(name, report)}\n=== END_{title} ===")
        if found := re.fullmatch(r"(?:stage_(\d+)|summary)_lifecycle_metrics\.json", name):
            rows.append(_row(found[1] or "all", report))
    if rows:
        heads = ["Stage", "OK", "Failed", "Req/s", "Out tok/s", *(f"{name} p50 ms" for name in _LATENCIES)]
        rows = [heads, *sorted(rows, key=lambda row: row[0] == "all")]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        show("".join("\n" + "  ".join(map(str.rjust, row, widths)) for row in rows))


def _row(stage: str, report: Json) -> list[str]:
    done = report["successes"]
    rates = (f"{done['throughput'][f'{name}_per_sec']:.2f}" for name in ("requests", "output_tokens"))
    medians = ((done["latency"][key] or {}).get("median") for key in _LATENCIES.values())
    times = ("-" if median is None else f"{median * 1000:.1f}" for median in medians)
    return [stage, str(done["count"]), str(report["failures"]["count"]), *rates, *times]
