"""Searches of running servers."""

import json
import signal
import subprocess
import sys

import pytest
from support.cli import wait_until
from support.real import llama_server

from tokenrig import TokenrigError
from tokenrig.plan.read import read_plan
from tokenrig.record.progress import SilentView
from tokenrig.runner.finish import read_run
from tokenrig.runner.search import search_plan


@pytest.fixture
def search(tmp_path):
    def search(url, *checks, **keys):
        plan = {"target": {"url": url}, "workload": {"input_tokens": 8, "output_tokens": 8}, "checks": checks}
        return search_plan(read_plan(plan | {"out": str(tmp_path / "search")} | keys), SilentView())

    return search


def test_it_finds_the_seats_of_the_simulator_past_a_floor_that_light_load_misses(start_sim, search):
    url = start_sim(max_num_seqs=2, step_ms=60)
    run = search(url, "ttft.p90 < 200ms", "output_tokens_per_s > 18", search={"max": 3}, load={"requests": 8})
    found = run.summary["search"]
    assert (found["highest_passing"], found["lowest_failing"], found["converged"]) == (2, 3, True)
    assert found["first_broken"] == "ttft.p90 < 200ms"
    assert run.exit_code == 0
    assert "takes 2 concurrent users within your limits; at 3, ttft" in run.summary["verdict"]["text"]
    assert read_run(run.path).summary["search"] == found


def test_requests_that_never_answer_fail_a_trial_early(start_sim, search):
    run = search(start_sim(faults={"hang": 1}), "ttft.p50 < 1s", search={"min": 4}, load={"requests": 4})
    assert (run.exit_code, run.summary["search"]["lowest_failing"]) == (1, 4)
    assert run.summary["complete"]
    assert run.summary["stages"][-1]["cancellations"]["stopped_early"]["count"] == 4


@pytest.mark.parametrize(("allowed", "code", "words"), [(0, 1, "requests fail"), ("60%", 0, "search's maximum")])
def test_failed_requests_fail_a_trial_unless_allowed(start_sim, search, allowed, code, words):
    url = start_sim(ttft_ms=200, faults={"http_429": 0.5})
    run = search(url, "e2e.p50 < 9s", search={"max": 1}, load={"requests": 4}, max_failures=allowed)
    assert run.exit_code == code
    assert words in run.summary["verdict"]["text"]


def test_it_says_when_the_budget_ends_it(start_sim, search):
    run = search(start_sim(ttft_ms=300), "e2e.p50 < 9s", search={"budget": 2}, load={"requests": 2})
    assert not run.summary["search"]["converged"]
    assert "budget ran out" in run.summary["verdict"]["text"]


def test_an_interrupted_search_keeps_its_bracket(start_sim, tmp_path):
    flags = ["--url", start_sim(ttft_ms=300), "--check", "e2e.p50 < 9s", "--duration", "1", "--out", tmp_path / "s"]
    with subprocess.Popen([sys.executable, "-m", "tokenrig", "search", *flags], stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: len(list(tmp_path.glob("s/stages/*.json"))) >= 3)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert json.loads((tmp_path / "s/summary.json").read_text())["search"]["highest_passing"] >= 1


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"checks": []}, "--check 'ttft"),
        ({"load": {"concurrency": 4}}, "load.concurrency"),
        ({"load": {"rate": 4}}, "load.rate"),
        ({"load": {"stages": [{"rate": 4}]}}, "load.stages"),
        ({"load": {"duration": "1h"}}, "budget"),
        ({"search": {"min": 1.5}}, "whole numbers"),
        ({"search": {"min": 9, "max": 2}}, "min is over max"),
        ({"search": {"precision": "1%"}}, "precision is for rates"),
    ],
)
def test_what_a_search_cannot_use_is_refused(search, keys, words):
    with pytest.raises(TokenrigError, match=words):
        search(None, "ttft.p99 < 1s", **keys)


def test_it_finds_and_names_the_slots_of_llama_server(search, measure):
    keys = {"workload": {"input_tokens": 2, "output_tokens": 20}}
    with llama_server(4) as url:
        target = {"url": url, "api": "completions"}
        full = measure(url, target=target, load={"concurrency": 4, "requests": 4}, **keys).summary["stages"][0]
        # With no ramp a fifth user waits for a whole reply, which leaves room for the machine's speed to vary.
        check = f"ttft.max < {full['e2e_ms']['p50'] / 2:.0f}ms"
        run = search(url, check, target=target, search={"min": 4, "max": 5}, load={"requests": 7, "ramp": 0}, **keys)
    assert (run.summary["search"]["highest_passing"], run.summary["search"]["lowest_failing"]) == (4, 5)
    assert "4 slots" in run.summary["verdict"]["text"]
