from pathlib import Path

import click
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.report.table import final_report
from tokenrig.report.text import clean, columns


def stage(value=12.5, number=200, **changes):
    spread = {"p50": value, "p99": value}
    return {
        "load": {"concurrency": 8},
        "complete": True,
        "valid": True,
        "requests": {"succeeded": number, "failed": 0, "cancelled": 0, "unsent": 0},
        "failures": {},
        "cancellations": {},
        "findings": [],
        "checks": [],
        "achieved": {"rate": value, "mean_concurrency": value},
        **dict.fromkeys(("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "send_lag_ms"), spread),
        **dict.fromkeys(("duration_s", "requests_per_s", "output_tokens_per_s", "timing_error_ms"), value),
        **dict.fromkeys(("input_tokens", "requested_input_tokens", "requested_output_tokens"), number * 128),
        "output_tokens": None if value is None else number * 31,
    } | changes


def report(*stages, **changes):
    summary = {
        "complete": True,
        "simulated": False,
        "ended": {"reason": "finished", "message": None},
        "model": "m",
        "url": "http://127.0.0.1:8000",
        "findings": [],
        "warmup": None,
        "stages": list(stages),
        "stages_not_run": [],
        "verdict": {"exit_code": 0, "text": "No request failed."},
    }
    return click.unstyle(final_report(summary | changes, Path("runs/one")))


def rows(text):
    return [line.split() for line in text.splitlines() if line.split()[:2] == ["1", "8"]]


def test_a_clean_run_shows_its_figures_and_no_alarm():
    text = report(stage(ttft_ms={"p50": 50.12, "p99": 360_000}))
    results, delivery = rows(text)
    assert results[2:8] == ["200", "0", "12.5", "12.5", "50.1", "360s"]
    assert delivery[5:9] == ["128", "128", "128", "31"]
    assert text.endswith("No request failed.\nSaved in runs/one")
    assert not any(word in text for word in ("INVALID", "PARTIAL", "SIMULATED", "Findings", "Checks"))


def test_what_was_not_measured_is_a_dash_and_a_little_is_not_zero():
    assert rows(report(stage(None)))[0][4:] == ["-"] * 10
    assert rows(report(stage(0.001)))[0][4:] == ["<0.01"] * 10


def test_alarms_come_first_and_mark_their_rows():
    ended = {"reason": "server_died", "message": "connection refused"}
    stages = stage(valid=False), stage(complete=False)
    text = report(*stages, simulated=True, complete=False, ended=ended, stages_not_run=[{"rate": 2.0}])
    heading, results = text.split("\n\n")[:2]
    for expected in ("SIMULATED", "PARTIAL", "connection refused", "rate 2/s", "INVALID: The client distorted stage 1"):
        assert expected in heading
    assert [row.split()[-1] for row in results.splitlines()[2:]] == ["INVALID", "PARTIAL"]


def test_failures_checks_and_shared_findings():
    finding = {"kind": "short_replies", "seen": "Replies were short.", "advice": "Look at ignore_eos."}
    failures = {"http_429": {"count": 3, "example": "[bold]slow\x1b[2J down[/]"}}
    checks = [[{"check": "ttft.p99 < 1", "value": value, "passed": value < 1000}] for value in (20, 1500)]
    text = report(
        stage(findings=[finding], failures=failures, checks=checks[0]), stage(findings=[finding], checks=checks[1])
    )
    assert "stage 1: 3 failed (http_429): [bold]slow down[/]" in text
    assert "pass  ttft.p99 < 1: 20.0 ms in stage 1\n  FAIL  ttft.p99 < 1: 1.50 s in stage 2" in text
    assert "Stages 1-2: Replies were short." in text
    assert text.count("Look at ignore_eos.") == 1


def test_a_run_with_no_stage_still_has_a_report():
    assert "PARTIAL: The run ended early: killed." in report(
        complete=False, ended={"reason": "killed", "message": None}
    )


def test_the_widest_table_fits():
    requests = {"succeeded": 999_999, "failed": 999_999, "unsent": 0}
    wide = stage(99_999, 999_999, load={"rate": 999_999.0, "concurrency": 999_999}, requests=requests, valid=False)
    assert max(map(len, report(*[wide] * 1000).splitlines())) <= 100


@settings(derandomize=True, deadline=None)
@given(st.none() | st.floats(0, 1e18), st.integers(0, 10**9), st.floats(1e-5, 1e6), st.text(max_size=30))
def test_any_values_fit_100_columns_and_hold_no_control_character(value, number, rate, text):
    text *= 40
    odd = stage(
        value,
        number,
        load={"rate": rate, "concurrency": 1_000_000},
        valid=False,
        failures={text: {"count": number, "example": text}},
        findings=[{"kind": text, "seen": text, "advice": text}],
        checks=[{"check": "error_rate < 1%", "value": value, "passed": None}],
    )
    for line in report(odd, model=text, complete=False, ended={"reason": "killed", "message": text}).split("\n"):
        assert columns(line) <= 100
        assert line.strip() == clean(line)
