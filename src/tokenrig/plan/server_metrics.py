"""Where the server's own figures come from."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokenrig.plan.target import Url
from tokenrig.plan.values import Pause, Seconds, Section, one_or_many


def _label_name(name: str) -> str:
    if not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]{0,200}", name):
        raise ValueError("a label's name may hold only letters, digits and _, and may not start with a digit or __")
    return name


def _interval(seconds: float) -> float:
    if seconds < 0.05:
        raise ValueError("scraping that often would load the server; give 50ms or more")
    return seconds


Urls = Annotated[list[Url], Field(max_length=64), BeforeValidator(one_or_many)]
Labels = dict[Annotated[str, AfterValidator(_label_name)], Annotated[str, Field(max_length=1000)]]


class Prometheus(Section):
    url: Url = Field(repr=False)
    labels: Labels = Field({}, max_length=30)
    wait: Pause = 30.0  # for its first scrape after a stage


class ServerMetrics(Section):
    enabled: bool = True
    urls: Urls = Field([], repr=False)
    interval: Annotated[Seconds, AfterValidator(_interval)] = 0.5
    dcgm_urls: Urls = Field([], repr=False)
    prometheus: Prometheus | None = None
    expect_transfer: bool | None = None  # by default, of a deployment with prefill workers

    @property
    def every_url(self) -> list[str]:
        return [*self.urls, *self.dcgm_urls, *([self.prometheus.url] if self.prometheus else [])]

    @model_validator(mode="after")
    def _counted_once(self) -> Self:
        if self.urls and self.prometheus:
            raise ValueError("urls (--metrics-url) and prometheus (--prometheus-url) would count twice; give one")
        return self
