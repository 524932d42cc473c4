"""Workers and the built-in proxy, started by hand, with no NIXL."""

import subprocess
import sys

import httpx
import pytest
from support.cli import wait_until
from support.real import fetch

FAST = {"transfer": "socket", "ttft_ms": 1}
BODY = {"prompt": "one two three " * 20, "max_tokens": 12, "temperature": 0}


def complete(url, headers=None, **fields):
    return httpx.post(f"{url}/v1/completions", json=BODY | fields, headers=headers, timeout=30, trust_env=False)


def text(response):
    return response.json()["choices"][0]["text"]


@pytest.fixture
def cluster(start_sim, stack):
    def start(decode=None, **prefill):
        workers = start_sim(role="prefill", **FAST, **prefill), start_sim(role="decode", **FAST | (decode or {}))
        flags = ["--port", "0", "--prefill", workers[0], "--decode", workers[1]]
        command = [sys.executable, "-m", "tokenrig.sim.proxy", *flags]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process.stdout.readline().split()[-1], *workers

    return start


def test_the_text_depends_on_the_bytes_and_a_stream_is_relayed_at_once(cluster, start_sim):
    url, _, decode = cluster(kv_capacity_tokens=80)  # room for one prompt, so each must be freed
    assert text(complete(url)) == text(complete(start_sim(ttft_ms=1)))
    assert text(complete(url, {"x-sim-fault": "skip_transfer"})) == text(complete(url))
    assert text(complete(url, {"x-sim-fault": "corrupt_transfer"})) != text(complete(url))
    assert complete(url, model="other").status_code == 404

    url, _, decode = cluster(decode={"itl_ms": 3_600_000})
    with httpx.stream("POST", f"{url}/v1/completions", json=BODY | {"stream": True}, trust_env=False, timeout=30) as r:
        assert next(r.iter_lines()).startswith("data: ")
    wait_until(lambda: 'num_requests_running{engine="0",model_name="sim"} 0' in fetch(f"{decode}/metrics"))


def test_an_unread_cache_is_freed_and_then_cannot_be_read(start_sim):
    prefill, decode = start_sim(role="prefill", kv_lease_ms=1, **FAST), start_sim(role="decode", **FAST)
    params = complete(prefill, max_tokens=1, kv_transfer_params={"do_remote_decode": True}).json()["kv_transfer_params"]
    wait_until(lambda: 'expired_reqs_total{engine="0",model_name="sim"} 1' in fetch(f"{prefill}/metrics"))
    for bad in ({}, {"remote_block_ids": [[10**12]]}, {"remote_block_ids": None}):
        assert complete(decode, kv_transfer_params=params | bad).status_code == 500
    assert 'failed_transfers_total{engine="0",model_name="sim"} 3' in fetch(f"{decode}/metrics")


def test_workers_that_tokenrig_did_not_start(cluster, measure):
    url, *workers = cluster(faults={"skip_transfer": 0.5})
    metrics = {"urls": workers, "expect_transfer": True}
    summary = measure(url, load={"concurrency": 1, "requests": 8}, server_metrics=metrics, output_check=True).summary
    stage = summary["stages"][0]
    assert (summary["verdict"]["exit_code"], summary["output_check"]["passed"]) == (0, True)
    assert (stage["transfer"]["transfers"], stage["transfer"]["share"]) == (4, 0.5)
    assert stage["transfer"]["ttft_split_ms"]["prefill"] > 0
    assert "few_transfers" in [finding["kind"] for finding in stage["findings"]]

    for checks, code in (([], 0), (["ttft.p50 < 60s"], 3)):
        summary = measure(url, server_metrics={"expect_transfer": True}, checks=checks).summary
        assert summary["stages"][0]["transfer"]["proven"] is None
        assert summary["verdict"]["exit_code"] == code
        assert "unproven" in summary["verdict"]["text"] or not summary["stages"][0]["valid"]
