"""llama.cpp's server."""

import re

from tokenrig.deploy.engines.flags import flags, value_in
from tokenrig.deploy.engines.seats import Launch, Rendering, Site


def render(site: Site) -> Rendering:
    (seat,), model = site.workers, site.deployment.model or ""
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:\w+)?", model) and not model.lower().endswith(".gguf")
    command = [*site.program(seat, "llama-server"), "--hf-repo" if is_on_hub else "--model", model]
    command += flags(site, seat, {"--metrics": True}, negates=True)
    launch = Launch(seat, command, metrics_url=f"{seat.url}/metrics" if "--metrics" in command else None)
    alias = value_in(command, "--alias", "-a")
    return Rendering([launch], alias and alias.partition(",")[0])
