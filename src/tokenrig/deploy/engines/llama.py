"""llama.cpp's server."""

import re
from dataclasses import replace
from typing import Any

from tokenrig.deploy.engines.flags import flag_of, flags, value_in
from tokenrig.deploy.engines.seats import Launch, Rendering, Site

_ON_OR_OFF = ("--flash-attn", "-fa", "--fit", "-fit", "--reasoning", "-rea", "--log-colors")
_TWO_WORDS = "--control-vector-layer-range"


def render(site: Site) -> Rendering:
    (seat,), model = site.workers, site.deployment.model or ""
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:\w+)?", model) and not model.lower().endswith(".gguf")
    command = [*site.program(seat, "llama-server"), "--hf-repo" if is_on_hub else "--model", model]
    options = {key: _spelled(flag_of(key), value) for key, value in seat.options.items()}
    command += flags(site, replace(seat, options=options), {"--metrics": True}, negates=True)
    launch = Launch(seat, command, metrics_url=f"{seat.url}/metrics" if "--metrics" in command else None)
    alias = value_in(command, "--alias", "-a")
    return Rendering([launch], alias and alias.partition(",")[0])


def _spelled(flag: str, value: Any) -> Any:
    if isinstance(value, bool) and flag in _ON_OR_OFF:
        return "on" if value else "off"
    if isinstance(value, list) and flag != _TWO_WORDS:
        return ",".join(map(str, value))
    return value
