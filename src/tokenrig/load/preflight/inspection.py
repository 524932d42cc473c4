"""Running the checks in order, and keeping secrets out of what they say."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import httpx

from tokenrig.errors import TokenrigError
from tokenrig.load.preflight import endpoint
from tokenrig.load.preflight.connection import find_address, http_client
from tokenrig.load.preflight.counting import LONG_PROMPT, SHORT_PROMPT, Line, fit, settle_counting
from tokenrig.load.preflight.fields import first_options, negotiate
from tokenrig.load.preflight.models import PLACEHOLDER, Listed, ModelList, judge_model, list_models
from tokenrig.load.preflight.probe import Answer, Refusal, probe
from tokenrig.load.preflight.refusals import describe, explain_refusal
from tokenrig.load.route import Route
from tokenrig.plan.schema import Plan
from tokenrig.plan.secrets import HIDDEN, public_url, scrub, secrets_of
from tokenrig.plan.target import Target
from tokenrig.record.model import Finding
from tokenrig.workload.text import Writer, make_writer
from tokenrig.workload.tokenizer import Tokenizer, load_tokenizer

Notify = Callable[[str], None]

_SIMULATOR = "tokenrig-sim"
_UNUSED_PROXY = "proxy variables are set, but are used only with --proxy env"
_SHORTEST_FRAGMENT = 4


@dataclass(frozen=True)
class Inspection:
    route: Route
    tokenizer: Tokenizer | None
    writer: Writer = field(repr=False)
    added_tokens: int  # what the server adds to a plain completions prompt, such as BOS
    template_tokens: int | None  # what the chat template adds
    server: dict[str, str | int | None]
    simulated: bool
    findings: list[Finding]
    secrets: tuple[str, ...] = field(repr=False)


def inspect_server(plan: Plan, url: str, *, salt: str, longest_request: int | None, notify: Notify) -> Inspection:
    """Check that the run can work, or raise TokenrigError. `notify` may be called from another thread."""
    full_url = endpoint.endpoint_url(url, plan.target.api)
    proxy = endpoint.choose_proxy(plan.target.proxy, full_url)
    keyed = plan.target.model_copy(update={"api_key": plan.target.api_key or endpoint.environment_key() or None})
    secrets = secrets_of(plan.model_copy(update={"target": keyed}), url, proxy)
    try:
        route = _first_route(plan.target, url, full_url, proxy)
        with http_client(route) as client:
            return _inspect(plan, client, route, salt, longest_request, notify, secrets)
    except httpx.InvalidURL as error:
        raise TokenrigError(
            _public(f"{public_url(full_url)} is not a usable URL ({error}); check --url", secrets)
        ) from None
    except TokenrigError as error:
        raise TokenrigError(_public(str(error), secrets)) from None


def _first_route(target: Target, url: str, full_url: str, proxy: str | None) -> Route:
    headers = endpoint.request_headers(target, url)
    try:
        family, address = find_address(full_url, proxy)
    except TokenrigError as error:
        if endpoint.ignores_environment_proxy(target.proxy, full_url):
            raise TokenrigError(f"{error} ({_UNUSED_PROXY})") from None
        raise
    return Route(
        url=full_url,
        api=target.api,
        model=target.model or PLACEHOLDER,
        headers=headers,
        options=first_options(target),
        family=family,
        address=address,
        proxy=proxy,
        tls=target.tls,
        keep_alive=target.keep_alive,
        timeout=target.timeout,
        stall_timeout=target.stall_timeout,
    )


def _inspect(
    plan: Plan,
    client: httpx.Client,
    route: Route,
    salt: str,
    longest_request: int | None,
    notify: Notify,
    secrets: tuple[str, ...],
) -> Inspection:
    target, workload = plan.target, plan.workload
    listing = list_models(client, route)
    if target.model is None and listing.models:
        route = replace(route, model=listing.models[0].name)
    writer = make_writer(None, salt)
    route, answer, findings = _first_answer(target, client, route, listing, writer, notify)
    findings = _proxy_findings(target, route) + judge_model(target.model, route.model, answer.model, listing) + findings
    listed = listing.find(route.model) or listing.find(answer.model) or Listed(route.model)

    tokenizer = None
    if workload.tokenizer:
        tokenizer = load_tokenizer(workload.tokenizer, trust_remote_code=workload.trust_remote_code)
        writer = make_writer(tokenizer, salt)
    line = _calibrate(client, route, tokenizer, writer, answer, notify)
    counting = settle_counting(line, route.api, tokenizer, writer, listed.root)
    context_length = target.context_length or listed.context_length
    _check_context(route, context_length, longest_request, counting.template_tokens or 0)

    software = answer.software or listed.owner
    return Inspection(
        route=route,
        tokenizer=tokenizer,
        writer=counting.writer,
        added_tokens=counting.added_tokens,
        template_tokens=counting.template_tokens,
        server={
            "url": public_url(route.url),
            "model": _public(route.model, secrets),
            "context_length": context_length,
            "software": _public(software[:200], secrets) if software else None,
            "proxy": public_url(route.proxy) if route.proxy else None,
        },
        simulated=any(model.owner == _SIMULATOR for model in listing.models),
        findings=[
            Finding(finding.kind, _public(finding.seen, secrets), _public(finding.advice, secrets))
            for finding in findings + counting.findings
        ],
        secrets=secrets,
    )


def _first_answer(
    target: Target, client: httpx.Client, route: Route, listing: ModelList, writer: Writer, notify: Notify
) -> tuple[Route, Answer, list[Finding]]:
    prompt = writer.text("probe/first", SHORT_PROMPT)
    options, outcome, findings = negotiate(
        target, public_url(route.url), lambda options: probe(client, replace(route, options=options), prompt, notify)
    )
    if isinstance(outcome, Refusal):
        raise TokenrigError(explain_refusal(outcome, route, listing))
    return replace(route, options=options, server_hangs_up=outcome.hung_up), outcome, findings


def _calibrate(
    client: httpx.Client, route: Route, tokenizer: Tokenizer | None, writer: Writer, first: Answer, notify: Notify
) -> Line | str:
    """How the server's count follows ours, or why that is unknown."""
    no_count = "the server reports no prompt token count"
    if first.input_tokens is None:
        return no_count
    # The first probe was in the built-in words, which are one token each for nearly any tokenizer.
    points = [] if tokenizer else [(SHORT_PROMPT, first.input_tokens)]
    for length in (SHORT_PROMPT, LONG_PROMPT)[len(points) :]:
        prompt = writer.text(f"probe/{length}", length)
        outcome = probe(client, route, prompt, notify)
        if isinstance(outcome, Refusal):
            return f"a probe failed ({describe(outcome)})"
        if outcome.input_tokens is None:
            return no_count
        points.append((tokenizer.count(prompt) if tokenizer else length, outcome.input_tokens))
    return fit(*points)


def _check_context(route: Route, limit: int | None, longest_request: int | None, template: int) -> None:
    if limit is not None and longest_request is not None and longest_request + template > limit:
        parts = f"prompt, output and {template} for the chat template" if template else "prompt and output"
        raise TokenrigError(
            f"the longest request needs {longest_request + template} tokens ({parts}), but the context length at "
            f"{public_url(route.url)} is {limit}; lower --input-tokens or --output-tokens, "
            "or give --context-length if that limit is wrong"
        )


def _proxy_findings(target: Target, route: Route) -> list[Finding]:
    if route.proxy:
        seen = f"Requests go through the proxy {public_url(route.proxy)}, whose delays are part of every time."
        return [Finding("proxy", seen, "Remove --proxy to measure the server alone.")]
    if endpoint.ignores_environment_proxy(target.proxy, route.url):
        seen = "Proxy variables are set, but requests go directly to the server."
        return [Finding("proxy_unused", seen, "Add --proxy env to go through the proxy.")]
    return []


def _public(text: str, secrets: tuple[str, ...]) -> str:
    """One printable line with no secret in it, not even the start of one in a message that was cut short."""
    text = scrub(text, secrets)
    for secret in secrets:
        for end in range(len(secret) - 1, _SHORTEST_FRAGMENT - 1, -1):
            text = text.replace(f"{secret[:end]}...", f"{HIDDEN}...")
    return "".join(char if char.isprintable() else "\ufffd" for char in " ".join(text.split()))
