"""What TensorRT-LLM's perf-sanity harness and disaggregated runner pass to the client, and look for in its output."""

import json
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from support.servers import DONE, STREAM_HEAD, chunk

LABELS = [
    "Request throughput (req/s):",
    "Output token throughput (tok/s):",
    "Total Token throughput (tok/s):",
    "User throughput (tok/s):",
    *(f"{of} {metric} (ms):" for of in ("Mean", "Median", "P99") for metric in ("TTFT", "ITL", "TPOT", "E2EL")),
]
ACCEPTANCE = "Mean Avg Decoded Tokens per Iter:"
MARKERS = ("!FAILED REQUESTS!", "!CHECK LOG FOR ERRORS!")
RANDOM = (
    "--dataset-name random --random-ids --tokenize-on-client "
    "--random-input-len 32 --random-output-len 8 --random-range-ratio 0.0"
)


def first(pattern, output):
    return next((float(found[1]) for line in output.splitlines() if (found := re.search(pattern, line))), None)


def figure(label, output):
    return first(re.escape(label) + r"\s+(-?[\d\.]+)", output)


@pytest.fixture
def harness(model, tmp_path):
    def run(url, data=RANDOM, rest="--backend openai"):
        flags = (
            f"--model {model} --tokenizer {model} --num-prompts 8 --max-concurrency 2 --no-test-input "
            f"--percentile-metrics ttft,tpot,itl,e2el --ignore-eos {data} {rest} "
            f"--host 127.0.0.1 --port {urlsplit(url).port}"
        )
        command = [sys.executable, "-m", "tokenrig", "compat", "trtllm", *flags.split()]
        output = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
        assert [label for label in LABELS if figure(label, output) is None] == []
        assert first(r"num_prompts=(\d+)", output) == 8
        for metric in ("TTFT", "E2EL"):
            assert first(rf"Median {metric} \(ms\):\s*(\d+\.?\d*)", output) == figure(f"Median {metric} (ms):", output)
        return output

    return run


def test_a_clean_run_passes(harness, start_sim, model):
    rest = "--backend openai --use-chat-template --trust-remote-code --save-request-time-breakdown metrics"
    output = harness(start_sim(model=model, ttft_ms=20, itl_ms=2), rest=rest)
    assert first(r"Failed requests:\s+(\d+)", output) == 0
    assert first(r"Successful requests:\s+(\d+)", output) == 8
    assert (figure("Total input tokens:", output), figure("Total generated tokens:", output)) == (256, 64)
    assert 20 <= figure("Median TTFT (ms):", output) <= figure("Median E2EL (ms):", output)
    assert not any(text in output for text in (*MARKERS, ACCEPTANCE))
    assert "--use-chat-template has no effect" in output


def test_failures_are_marked_and_exit_with_0(harness, start_sim, model):
    output = harness(start_sim(model=model, ttft_ms=1, faults={"truncate": 0.25}))
    assert first(r"Failed requests:\s+(\d+)", output) == 2
    assert first(r"Successful requests:\s+(\d+)", output) == 6
    assert all(marker in output for marker in MARKERS)


def test_without_streaming_the_first_token_comes_with_the_last(harness, start_sim, model):
    output = harness(start_sim(model=model, ttft_ms=20), rest="--backend openai-chat --non-streaming")
    assert figure("Mean TTFT (ms):", output) == figure("Mean E2EL (ms):", output) >= 20


def test_speculative_decoding_with_a_data_file(harness, scripted, tmp_path):
    def speculate(call):
        choices = [{"index": 0, "text": " a b", "avg_decoded_tokens_per_iter": rate} for rate in (1.0, 2.5)]
        events = [b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode() for choice in choices]
        call.send(STREAM_HEAD + chunk(b"".join([*events, *call.events()[-3:-1], DONE])) + chunk(b""))

    rows = [{"input": {"messages": [{"content": "no"}, {"content": f"ask {k}"}], "max_tokens": 4}} for k in range(8)]
    (tmp_path / "data.json").write_text("\n".join(map(json.dumps, rows)))
    server = scripted(speculate)
    assert figure(ACCEPTANCE, harness(server.url, "--dataset-name trtllm_custom --dataset-path data.json")) == 2.5
    assert sorted(call.prompt for call in server.calls) == [f"ask {k}" for k in range(8)]
    assert len({call.connection for call in server.calls}) == 8
    assert server.calls[0].body | {"prompt": "", "model": ""} == {
        "model": "",
        "prompt": "",
        "max_tokens": 4,
        "temperature": 0.0,
        "repetition_penalty": 1.0,
        "logprobs": None,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
