"""What the clients ask of a server besides the load. None of it is timed."""

import time
from typing import Any

import httpx

from tokenrig.compat.common import warn
from tokenrig.errors import TokenrigError
from tokenrig.load.preflight import endpoint
from tokenrig.plan.secrets import public_url
from tokenrig.plan.target import Target

_TIMEOUT_S = 10.0
_PROFILE_TIMEOUT_S = 1800.0  # stopping writes the trace, which takes minutes


class Server:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._url = endpoint.endpoint_url(target.url or "", target.api)

    def wait(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while (answer := self._ask("GET", endpoint.models_url(self._url))) is None or answer.is_server_error:
            if time.monotonic() > give_up:
                raise TokenrigError(
                    f"{public_url(self._url)} is not ready after {seconds} s; raise --ready-check-timeout-sec"
                )
            time.sleep(1)

    def first_model(self) -> tuple[str, str]:
        """Its name, and the model that it was loaded from."""
        url = endpoint.models_url(self._url)
        match self._json(url):
            case {"data": [{"id": str(name)} as entry, *_]}:
                return name, str(entry.get("root") or name)
        raise TokenrigError(f"{public_url(url)} lists no model; check that the server is up, or give --model")

    def profile(self, action: str) -> None:
        answer = self._ask("POST", endpoint.root_url(self._url, f"/{action}_profile"), _PROFILE_TIMEOUT_S)
        if answer is None or not answer.is_success:
            warn(f"--profile: the server did not accept /{action}_profile")

    def energy(self) -> tuple[float, float] | None:
        """TensorRT-LLM's running total of joules, and its clock."""
        match self._json(endpoint.root_url(self._url, "/energy_metrics")):
            case {"total_energy_j": int() | float() as joules, "query_time": int() | float() as at}:
                return joules, at
        return None

    def _json(self, url: str) -> Any:
        answer = self._ask("GET", url)
        try:
            return answer.json() if answer is not None and answer.is_success else None
        except (ValueError, RecursionError):
            return None

    def _ask(self, method: str, url: str, timeout: float = _TIMEOUT_S) -> httpx.Response | None:
        target = self._target
        try:
            return httpx.request(
                method,
                url,
                headers=endpoint.request_headers(target, target.url or ""),
                proxy=endpoint.choose_proxy(target.proxy, url),
                verify=url.startswith("https:") and not target.tls.insecure,
                timeout=timeout,
                trust_env=False,
            )
        except (httpx.HTTPError, httpx.InvalidURL):
            return None
