"""The result of `tokenrig link`, for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenrig.report.figures import figure
from tokenrig.report.grid import grid
from tokenrig.report.text import styled, wrapped

_Data = Mapping[str, Any]
_COLUMN_GROUP_WIDTH = 22
_MEMORIES = {
    "host": "This is host memory. GPU memory takes other paths: measure it with --memory gpu.",
    "gpu": "This is GPU memory.",
}


def link_report(result: _Data, width: int) -> str:
    links = result["environments"]
    heading = f"NIXL {result['op']}s over UCX, in blocks of up to {_size(result['block_bytes'])}."
    lines = wrapped(f"{heading} {_MEMORIES[result['memory']]}", width)
    measured = [(number, link) for number, link in enumerate(links, 1) if link["sizes"]]
    across = max(1, width // _COLUMN_GROUP_WIDTH - 1)
    for start in range(0, len(measured), across):
        lines += ["", *_table(measured[start : start + across], width)]
    if measured:
        lines += wrapped("Each figure is the median of transfers whose bytes were checked.", width)
    if cache := result["kv_cache"]:
        lines += ["", *wrapped(_cache_size(cache), width)]
    for number, link in enumerate(links, 1):
        lines += ["", *(styled(line, "bold") for line in wrapped(link["name"], width, f"#{number} "))]
        lines += _details(link, width)
    if not result["complete"]:
        lines += ["", styled("Interrupted: this result is partial.", "warn")]
    return "\n".join(lines)


def _size(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _table(links: Sequence[tuple[int, _Data]], width: int) -> list[str]:
    sizes = sorted({row["bytes"] for _, link in links for row in link["sizes"]})
    groups = [("", {"size": [_size(size) for size in sizes]})]
    for number, link in links:
        missing = [figure(None)] * (len(sizes) - len(link["sizes"]))
        speeds = [figure(row["gb_per_s"]) for row in link["sizes"]]
        times = [figure(row["latency_ms"]["p50"]) for row in link["sizes"]]
        groups.append((f"#{number}", {"GB/s": speeds + missing, "ms": times + missing}))
    return grid(groups, width)


def _cache_size(cache: _Data) -> str:
    text = (
        f"The KV cache of {cache['prompt_tokens']:,} tokens is {_size(cache['bytes'])}: "
        f"{_size(cache['bytes_per_token'])} a token, in {cache['layers']} layers of {cache['dtype']}"
        f"{' with MLA' if cache['attention'] == 'mla' else ''}."
    )
    return text + (" That is an upper bound, as some layers do not keep every token." if cache["upper_bound"] else "")


def _details(link: _Data, width: int) -> list[str]:
    facts = {}
    if link["gpus"]:
        near, far = (f"{gpu['name']} ({gpu['uuid'][:12]})" for gpu in link["gpus"])
        facts["GPUs"] = f"{near} at both ends" if link["same_gpu"] else f"{near} and {far}"
    if link["sizes"]:
        detour = ", through host memory" if link["through_host"] else ""
        facts["payload"] = ", ".join(link["payload"] or ["unknown"]) + detour
        facts["active messages"] = ", ".join(link["active_messages"] or ["unknown"])
        shares = ", ".join(
            f"{name} counted {share:.2f}x the payload" for name, share in (link["interfaces"] or {}).items()
        )
        facts["interfaces"] = "unknown" if link["interfaces"] is None else shares or "none counted the payload"
    if implied := link["kv_transfer"]:
        how = "extrapolated beyond the sizes measured" if implied["extrapolated"] else "from the sizes measured"
        facts["KV transfer"] = f"{figure(implied['ms'])} ms{' within one GPU' if link['same_gpu'] else ''}, {how}"
    facts["environment"] = _variables(link["env"])
    if link["peer_env"] not in (None, link["env"]):
        facts["at the other end"] = _variables(link["peer_env"])
    lines = [line for name, text in facts.items() for line in wrapped(text, width, f"   {name:<18}")]
    for finding in link["findings"]:
        text = f"{finding['seen']} {finding['advice']}"
        lines += [styled(line, "warn") for line in wrapped(text, width, "   warning: ")]
    if link["failure"]:
        lines += [styled(line, "bad") for line in wrapped(link["failure"]["seen"], width, "   failed: ")]
    return lines


def _variables(env: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in env.items())
