"""Bounded GETs, which carry the target's key only to the target's own origin."""

import time
from dataclasses import replace
from urllib.parse import urlsplit

import httpx

from tokenrig.load.preflight.connection import http_client
from tokenrig.load.preflight.endpoint import choose_proxy, host_and_port
from tokenrig.load.route import Route
from tokenrig.plan.target import Tls

TIMEOUT_S = 5.0
MAX_PAGE_BYTES = 8 << 20


class Unavailable(Exception):
    """Its text is the cause, in a few words."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def client_for(url: str, route: Route, proxy_setting: str | None) -> httpx.Client:
    if (urlsplit(url).scheme, host_and_port(url)) != (urlsplit(route.url).scheme, host_and_port(route.url)):
        tls = Tls(ca_file=route.tls.ca_file, insecure=route.tls.insecure)
        route = replace(route, url=urlsplit(url).geturl(), headers={}, proxy=choose_proxy(proxy_setting, url), tls=tls)
    return http_client(route)


def fetch(client: httpx.Client, url: str, timeout: float = TIMEOUT_S, limit: int = MAX_PAGE_BYTES) -> bytes:
    deadline = time.monotonic() + timeout
    headers = {"Accept": "text/plain;version=0.0.4,*/*;q=0.1", "Accept-Encoding": "identity"}
    body = bytearray()
    try:
        with client.stream("GET", url, headers=headers, timeout=timeout) as response:
            if not response.is_success:
                raise Unavailable(f"HTTP {response.status_code}", response.status_code)
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > limit:
                    raise Unavailable(f"the reply is over the limit of {limit >> 20} MB")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("")
    except httpx.TimeoutException:
        raise Unavailable(f"no whole reply within {timeout:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise Unavailable(" ".join(str(error).split())[:200] or type(error).__name__) from None
    return bytes(body)
