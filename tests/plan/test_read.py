from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.errors import TokenrigError
from tokenrig.plan.keys import all_keys
from tokenrig.plan.read import read_plan
from tokenrig.plan.schema import Plan


@pytest.fixture
def read(tmp_path):
    def read(text, overrides=None, names=None):
        (tmp_path / "p.yaml").write_text(text)
        return read_plan(tmp_path / "p.yaml", overrides or {}, names or {})

    return read


def stages(plan):
    return [stage.described() for stage in plan.load.resolved_stages()]


def test_empty_sections_are_the_defaults(read):
    assert read("{}") == read("load:\nworkload:\nchecks:\ntarget:\n  tls:\n  headers:\n") == Plan()


def test_checks_take_any_kind_of_space():
    assert read_plan({"checks": "ttft.p99\xa0<\t1"}).checks == ["ttft.p99 < 1"]


def test_text_keys_keep_their_spelling(read):
    plan = read("target: {model: 1.10, headers: {X-On: true}, body: {top_p: 1.10}}\nsalt: 007")
    assert (plan.target.model, plan.salt) == ("1.10", "007")
    assert (plan.target.headers, plan.target.body) == ({"X-On": "true"}, {"top_p": 1.1})


def test_paths_are_relative_to_the_file_but_flags_are_not(read, tmp_path):
    (tmp_path / "tok").mkdir()
    plan = read("target: {tls: {ca_file: ca.pem}}\nworkload: {tokenizer: tok}", {"target.tls.cert_file": "c.pem"})
    assert (plan.target.tls.ca_file, plan.target.tls.cert_file) == (tmp_path / "ca.pem", Path("c.pem"))
    assert plan.workload.tokenizer == str(tmp_path / "tok")
    assert read("workload: {tokenizer: org/name}").workload.tokenizer == "org/name"


def test_plans_and_mappings_are_sources_and_stay_unchanged():
    source = {"load": {"stages": [{"rate": 2}], "requests": 5}, "checks": "e2e.p50 < 1"}
    plan = read_plan(source)
    assert read_plan(plan) == plan
    assert read_plan(source, {"load.duration": 3}) == read_plan(plan, {"load.duration": 3}) != plan
    assert source["load"] == {"stages": [{"rate": 2}], "requests": 5}


def test_a_mapping_that_holds_itself_is_refused():
    source = {}
    source["target"] = source
    with pytest.raises(TokenrigError, match="nested deeper"):
        read_plan(source)


def test_url_and_sim_replace_each_other(read):
    assert read("deployment: {engine: sim}", {"target.url": "h:1"}).deployment is None
    assert read("target: {url: 'h:1'}", {"deployment.engine": "sim"}).target.url is None
    with pytest.raises(TokenrigError, match="not both"):
        read("{}", {"target.url": "h:1", "deployment.engine": "sim"})


@pytest.mark.parametrize(
    ("load", "flags", "expected"),
    [
        ("{rate: 2, burstiness: 2, requests: 5}", {"concurrency": "3"}, {"concurrency": 3, "requests": 5}),
        ("{concurrency: 4, requests: 5}", {"rate": "2"}, {"rate": 2, "requests": 5, "arrival": "poisson"}),
        ("{stages: [{rate: 1}, {rate: 2}], duration: 5}", {"concurrency": "3"}, {"concurrency": 3, "duration": 5}),
        ("{stages: [{concurrency: 1, requests: 9}]}", {"duration": "1m"}, {"concurrency": 1, "duration": 60}),
        ("{concurrency: 1, duration: 9, at_deadline: cancel}", {"requests": "4"}, {"concurrency": 1, "requests": 4}),
        ("{stages: [{concurrency: 1, ramp: 9}]}", {"ramp": "1"}, {"concurrency": 1, "ramp": 1, "duration": 16}),
        ("{rate: 1, burstiness: 2}", {"arrival": "constant"}, {"rate": 1, "arrival": "constant", "duration": 15}),
    ],
)
def test_load_flags_replace_what_would_contradict_them(read, load, flags, expected):
    assert stages(read(f"load: {load}", {f"load.{key}": value for key, value in flags.items()})) == [expected]


def test_checks_headers_and_body_add_up(read):
    plan = read(
        "checks: e2e.p50 < 1\ntarget: {headers: {X-A: a, X-B: b}, body: {kwargs: {a: 1}}}",
        {"checks": ["itl.max < 1"], "target.headers": {"x-a": "new"}, "target.body": {"kwargs": {"b": 2}}},
    )
    assert plan.checks == ["e2e.p50 < 1", "itl.max < 1"]
    assert (plan.target.headers, plan.target.body) == ({"X-B": "b", "x-a": "new"}, {"kwargs": {"a": 1, "b": 2}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("load:\n  concurency: 2", "p.yaml:2: load.concurency: unknown key; did you mean concurrency?"),
        ("workload: {input-tokens: 2}", "did you mean input_tokens?"),
        ("workload: {rate: 2}", "it belongs under load"),
        ("model: m", "it belongs under target"),
        ("load: {seed: 1}", "it belongs at the top level"),
        ("target: {cafile: x}", "did you mean ca_file, under target.tls?"),
        ("target: {api: completion}", "did you mean completions?"),
        ("deployment: {engine: sim, options: {faults: {trunc: 1}}}", "did you mean truncate?"),
        ("deployment: {options: {}}", "deployment.engine: is missing; use one of sim"),
        ("load:\n  stages:\n  - rate: 1\n  - rate: -1", "p.yaml:4: load.stages[1].rate"),
        ("load: {duration: 1:30}", "expected a time"),
        ("load: {workers: true}", "expected a number"),
        ("load: 5", "load: expected keys with values"),
        ("# nothing", "is empty"),
        ("load:\n\xa0\xa0rate: 1", "no-break spaces"),
        ("```yaml\nload:\n```", "Markdown fence"),
        ("- a", "expected sections"),
    ],
)
def test_errors_name_the_place_and_the_fix(read, text, message):
    with pytest.raises(TokenrigError) as caught:
        read(text)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_errors_tell_a_flag_from_the_file(read):
    with pytest.raises(TokenrigError, match=r"p.yaml:1: checks\[0\]: 'a'.*\n--check: 'b'"):
        read("checks: [a]", {"checks": ["b"]}, {"checks": "--check"})


def test_only_a_few_problems_are_listed():
    with pytest.raises(TokenrigError) as caught:
        read_plan({f"key{n}": 1 for n in range(5000)})
    assert len(str(caught.value).splitlines()) == 6


@pytest.mark.parametrize(
    "text",
    [
        "target: {api_key: é-s3cret}",
        "target: {apikey: s3cret}",
        "target: {api_key:s3cret}",
        "target: {api_key: *s3cret}",
        "target: {api_key: !s3cret }",
        "target: {api_key: 's3cret}",
        "target: {url: 'ftp://u:s3cret@h'}",
        "target: {proxy: 'https://u:s3cret@h'}",
        "target: http://u:s3cret@h",
        "target: {headers: 'Authorization: s3cret'}",
        "target: {headers: {'Authorization: s3cret': x}}",
        "target: {headers: {A: é-s3cret}}",
    ],
)
def test_errors_hold_no_secret(read, text):
    with pytest.raises(TokenrigError) as caught:
        read(text)
    assert "s3cret" not in str(caught.value).rpartition("p.yaml")[2]


KEYS = st.sampled_from([".".join(key) for key in all_keys(Plan)])
ODD = st.sampled_from([None, True, -1, 0, 2, 1e300, 10**400, "", "x", "1,2", "sim", [], [None], [{}], {}, {"a": []}])


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.dictionaries(KEYS, ODD, max_size=3))
def test_any_values_give_a_stable_plan_or_a_clear_error(overrides):
    try:
        plan = read_plan(None, overrides)
    except TokenrigError:
        return
    assert read_plan(plan) == plan
