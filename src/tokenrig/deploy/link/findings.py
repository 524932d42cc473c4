"""What the transports in use say about a link."""

from collections.abc import Iterator, Mapping
from typing import Any

_MOST = 0.9
_SMALLEST_TELLING_SIZE = 1 << 20  # below this, headers and other traffic drown the payload


def findings(link: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    tcp_payload, tcp_messages = (
        any(name.startswith("tcp/") for name in link[key] or ()) for key in ("payload", "active_messages")
    )
    if link["payload"] is None:
        yield _finding(
            "unknown_transport",
            "UCX did not print which transport it chose.",
            "Leave UCX_PROTO_INFO and UCX_LOG_FILE unset.",
        )
    if link["same_gpu"]:
        yield _finding(
            "same_gpu",
            "Both ends are on one GPU, so these figures say nothing of NVLink, PCIe or a network between two.",
            "Make two GPUs visible, or use --listen and --connect.",
        )
    if link["through_host"]:
        yield _finding(
            "gpu_fallback",
            f"The payload fell back to a slow path: copied to host memory, then over {', '.join(link['payload'])}.",
            "Allow cuda_ipc in UCX_TLS, and let each end see both GPUs. "
            "Without NVLink, reads may need UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on."
            if link["same_host"]
            else "A direct path between hosts needs an RDMA device in UCX_NET_DEVICES, and GPUDirect RDMA.",
        )
    elif link["same_host"] and tcp_payload:
        yield _finding(
            "tcp_fallback",
            "Both ends are on one host, but the payload fell back to TCP.",
            "Allow sm in UCX_TLS. Containers must share their PID and IPC namespaces, and may need CAP_SYS_PTRACE.",
        )
    elif link["same_host"] and tcp_messages:
        yield _finding(
            "tcp_active_messages",
            "Both ends are on one host, but active messages fell back to TCP.",
            "Set UCX_MM_ERROR_HANDLING=y, and allow sm in UCX_TLS.",
        )
    if link["payload"] and link["interfaces"] is not None and link["sizes"][-1]["bytes"] >= _SMALLEST_TELLING_SIZE:
        carried = sum(link["interfaces"].values())
        only_tcp = all(name.startswith("tcp/") for name in link["payload"])
        if (only_tcp and carried < _MOST) or (not tcp_payload and carried >= _MOST):
            yield _finding(
                "counters_disagree",
                f"UCX named {', '.join(link['payload'])}, but network interfaces counted {carried:.2f}x the payload.",
                "Other traffic, or counters that update slowly, can cause this: repeat with larger --sizes when quiet.",
            )


def _finding(kind: str, seen: str, advice: str) -> dict[str, str]:
    return {"kind": kind, "seen": seen, "advice": advice}
