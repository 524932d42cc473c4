import pytest

from tokenrig.errors import TokenrigError
from tokenrig.plan.read import read_plan
from tokenrig.plan.suite import read_suite

SUITE = """\
name: nightly
gate: {tolerance: 5%, metrics: {ttft: true}}
defaults:
  deployment: {engine: trtllm, model: 1.10, prefill: {count: 1}, decode: {count: 2}}
  workload: {input_tokens: {distribution: uniform, min: 8, max: 16}, output_tokens: 4}
  load: {concurrency: 2, requests: 10}
cases:
  plain:
  links:
    ids: [old-name]
    gate: {metrics: {tpot: false}}
    workload: {input_tokens: {distribution: normal, mean: 100, std: 5}}
    matrix: {deployment.transfer: [nixl, ucx], load.concurrency: [[1, 4], 8]}
  file:
    workload: {input_tokens: null, data: rows.jsonl}
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "suite.yaml").write_text(text)
        return tmp_path / "suite.yaml"

    return write


def refusal(*source):
    with pytest.raises(TokenrigError) as caught:
        read_suite(*source)
    return str(caught.value)


def test_cases_lie_over_the_defaults(write, tmp_path):
    suite = read_suite(write(SUITE), {"load.requests": 3})
    plain, *links, file = suite.cases
    assert (suite.name, plain.name, plain.ids, plain.plan.deployment.model) == ("nightly", "plain", (), "1.10")
    assert [(case.name, case.plan.deployment.transfer, case.plan.load.concurrency) for case in links] == [
        ("links-transfer=nixl-concurrency=1,4", "nixl", [1, 4]),
        ("links-transfer=nixl-concurrency=8", "nixl", [8]),
        ("links-transfer=ucx-concurrency=1,4", "ucx", [1, 4]),
        ("links-transfer=ucx-concurrency=8", "ucx", [8]),
    ]
    assert {(case.plan.load.requests, case.plan.deployment.decode.count) for case in suite.cases} == {(3, 2)}
    alone = read_plan({"workload": {"input_tokens": {"distribution": "normal", "mean": 100, "std": 5}}})
    assert links[0].plan.workload.input_tokens == alone.workload.input_tokens
    assert links[0].gate == {"tolerance": "5%", "metrics": {"ttft": True, "tpot": False}}
    assert plain.gate == {"tolerance": "5%", "metrics": {"ttft": True}}
    assert file.plan.workload.data.path == [str(tmp_path / "rows.jsonl")]
    assert suite.named("links") == suite.named("old-name") == links
    with pytest.raises(TokenrigError, match=r"no case 'plian'.*plain"):
        suite.named("plian")


def test_matrix_names_do_not_depend_on_order_and_hold_no_secret():
    axes = {"seed": [1, 2], "target.api_key": ["sk-one"], "target.body": [{"top_k": 1}, {"top_k": 2}]}
    backwards = {key: values[::-1] for key, values in reversed(axes.items())}
    first, second = ({case.name: case.plan for case in read_suite({"matrix": m}).cases} for m in (axes, backwards))
    assert first == second
    assert len(first) == 4
    assert "sk-one" not in str(list(first))


def test_a_plan_is_a_suite_of_one_but_a_suite_is_no_plan(write):
    (case,) = read_suite(path := write("seed: 4")).cases
    assert (case.name, case.plan) == ("suite", read_plan(path))
    with pytest.raises(TokenrigError, match=r"suite.yaml is a suite.*tokenrig gate"):
        read_plan(write(SUITE))


def test_every_problem_is_told_once_with_its_line_and_cases(write):
    text = "defaults:\n  seed: x\ncases:\n  a:\n    load: {rat: 2}\n  b:\n    matrix:\n      load.rate: [1, -1]\n  c: 5"
    path = write(text)
    assert refusal(path).replace(str(path), "F").splitlines() == [
        "F:9: cases.c: expected keys with values under it, each written `key: value`",
        "F:5: load.rat: unknown key; did you mean rate? (case a)",
        "F:2: seed: 'x' is not valid: expected a whole number (cases a, b-rate=1 and 1 more)",
        "F:8: load.rate[0]: '-1' is not valid: must be at least 1e-05 (case b-rate=-1)",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cases: {}", ":1: cases: is empty"),
        ("cases: [a]", ":1: cases: expected keys"),
        ("cases: {a: }\nload: {}", ":2: load: is not a key of a suite; move it under defaults"),
        ("matrix: {seed: 1}", "matrix.seed: expected a plan's key and its values"),
        ("matrix: {seed: [1, 1]}", "is there twice"),
        ("cases: {a: {ids: [[b]]}}", "cases.a.ids: expected a name"),
        ('cases: {"a\\e[2J": }', "expected a name"),
        ("matrix: {" + ", ".join(f"k{n}: [1, 2]" for n in range(80)) + "}", "limit of 1,000 cases"),
    ],
)
def test_malformed_suites(write, text, message):
    assert message in refusal(write(text))


def test_a_flag_cannot_make_a_case_name_untrue():
    assert "--seed: the matrix sets seed" in refusal({"matrix": {"seed": [1, 2]}}, {"seed": 3}, {"seed": "--seed"})
