"""inference-perf's report files, printed blocks and charts, computed from a stored run."""

from tokenrig.compat.inference_perf.config import Config


def needs_text(config: Config) -> bool:
    """Whether the run must keep bodies and replies: to count replies again, to list them, or to measure media."""
    report = config.report.request_lifecycle
    listed = report.per_request and (report.per_request_fields.request or report.per_request_fields.response)
    shared = config.data.shared_prefix
    media = config.data.multimodal or (shared and shared.multimodal) or config.data.type == "visionarena"
    return bool(not report.use_server_output_tokens or listed or media)
