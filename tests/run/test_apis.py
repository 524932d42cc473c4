"""Whole runs in each of the further APIs."""

import pytest
from support.real import llama_server
from support.results import finding_kinds, outcome, rows, stage

import tokenrig

POOLING = ("embeddings", "rerank")


@pytest.mark.parametrize("api", ["responses", "messages", *POOLING])
def test_against_the_simulator(start_sim, tmp_path, api):
    url = start_sim(ttft_ms=2, itl_ms=1, api_key="sesame", faults={"error_event": 0.25})
    pooled = api in POOLING
    run = tokenrig.run(
        {
            "target": {"url": f"{url}/v1/{api}", "api_key": "sesame"},
            "load": {"concurrency": 1, "requests": 4},
            "workload": {"input_tokens": 200, **({} if pooled else {"output_tokens": 6})},
            "out": str(tmp_path / "run"),
        }
    )
    figures = stage(run)
    assert outcome(run) == {"ok": 3, "server_error": 1}
    totals = {"embeddings": (600, 0), "rerank": (1200, 0)}.get(api, (609, 18))  # rerank adds a query
    assert (figures["input_tokens"], figures["output_tokens"]) == totals
    assert (rows(run)[0]["output_source"], figures["e2e_ms"]["count"]) == ("server", 3)
    assert (figures["ttft_ms"] or {}).get("count", 0) == (0 if pooled else 3)
    assert "short_replies" not in finding_kinds(figures)


def test_generating_on_llama_server(measure):
    with llama_server(1) as url:
        for api in ("responses", "messages"):
            for stream in (True, False):
                run = measure(url, target={"api": api, "stream": stream}, load={"concurrency": 1, "requests": 2})
                assert outcome(run) == {"ok": 2}
                assert all(row["input_tokens"] > 16 and 1 <= row["output_tokens"] <= 4 for row in rows(run))


def test_embeddings_on_llama_server(tmp_path):
    with llama_server(1, "--embeddings", "--pooling", "mean") as url:
        plan = {"workload": {"input_tokens": 16}, "load": {"concurrency": 1, "requests": 3}}
        run = tokenrig.run(plan | {"target": {"url": url, "api": "embeddings"}, "out": str(tmp_path / "run")})
    assert outcome(run) == {"ok": 3}
    assert (stage(run)["input_tokens"], stage(run)["output_tokens"]) == (pytest.approx(48, abs=3), 0)
