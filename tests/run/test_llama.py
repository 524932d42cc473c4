"""A real model on a real engine."""

import re

import pytest
from support.real import fetch, llama_server, smollm2_tokenizer
from support.results import rows, stage

from tokenrig import TokenrigError


@pytest.fixture(scope="module")
def llama():
    with llama_server() as url:
        yield url


def tokens_predicted(url):
    return int(re.search(r"^llamacpp:tokens_predicted_total (\d+)", fetch(f"{url}/metrics"), re.MULTILINE)[1])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["chat", "completions"])
def test_token_counts_are_the_servers(llama, measure, api, stream):
    before = tokens_predicted(llama)
    run = measure(
        llama,
        target={"api": api, "stream": stream},
        workload={"tokenizer": smollm2_tokenizer(), "input_tokens": 24, "output_tokens": 8},
        load={"concurrency": 2, "requests": 4},
    )
    figures = stage(run)
    assert run.exit_code == 0
    assert figures["output_tokens"] == 4 * 8
    three_probes = 3 * 2
    assert tokens_predicted(llama) - before == figures["output_tokens"] + three_probes
    template = run.manifest["client"]["template_tokens"] if api == "chat" else 0
    assert [row["input_tokens"] for row in rows(run)] == [24 + template] * 4
    assert figures["ttft_ms"]["count"] == (4 if stream else 0)


def test_no_request_is_lost_to_the_close_that_follows_each_stream(llama, measure):
    run = measure(
        llama,
        target={"api": "completions"},
        workload={"input_tokens": 2, "output_tokens": 3},
        load={"concurrency": 4, "requests": 60},
    )
    assert "no_response" not in stage(run)["failures"]
    assert run.manifest["client"]["keep_alive"] is False


def test_a_prompt_past_the_context_is_refused_before_any_load(llama, measure):
    with pytest.raises(TokenrigError, match="2048"):
        measure(llama, workload={"input_tokens": 3000})
