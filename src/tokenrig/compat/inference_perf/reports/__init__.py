"""inference-perf's report files, printed blocks and charts, computed from a stored run."""

from collections.abc import Sequence
from pathlib import Path

from tokenrig.compat.inference_perf.config import Config
from tokenrig.runner.result import Run


def needs_text(config: Config) -> bool:
    """Whether the run must keep bodies and replies: to count replies again, to list them, or to measure media."""
    report = config.report.request_lifecycle
    listed = report.per_request and (report.per_request_fields.request or report.per_request_fields.response)
    shared = config.data.shared_prefix
    media = config.data.multimodal or (shared and shared.multimodal) or config.data.type == "visionarena"
    return bool(not report.use_server_output_tokens or listed or media)


def write_reports(config: Config, run: Run, folder: Path, first_stage: int = 0) -> dict[str, Path]:
    """Write and print the reports, and return their files. They start at the run's stage `first_stage`, as stage 0."""
    # Imported late, so that numpy and pyarrow are not loaded while the run measures.
    from tokenrig.compat.inference_perf.reports.write import write_all

    return write_all(config, run, folder, first_stage)


def analyze(folders: Sequence[str | Path], unified: str | Path | None = None) -> None:
    """Draw each folder's charts into it, and those of all of them together into `unified`."""
    from tokenrig.compat.inference_perf.reports.charts import draw_all

    draw_all([Path(folder) for folder in folders], Path(unified) if unified else None)
