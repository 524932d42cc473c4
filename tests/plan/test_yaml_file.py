import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.errors import TokenrigError
from tokenrig.plan.yaml_file import MAX_BYTES, parse_document, read_document


def parse(text):
    return parse_document(text, "p.yaml").data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    path = tmp_path / "p.yaml"
    path.write_bytes("a: é\nb:\n  c: 1\n".replace("\n", newline).encode(encoding))
    document = read_document(path)
    assert document.data == {"a": "é", "b": {"c": 1}}
    assert document.place(("b", "c", "absent")) == f"{path}:3"


@pytest.mark.parametrize("text", ["1:30", "010", "2024-01-02", "no", "0x10", ".inf", "1e999", "9" * 5000])
def test_yaml_1_1_oddities_stay_text(text):
    assert parse(f"a: {text}") == {"a": text}


def test_scalars_and_keys():
    assert parse("[1e3, -2, .5, True, ~, '1', !!str 2]") == [1000.0, -2, 0.5, True, None, "1", "2"]
    assert parse("{50256: -100, true: 1}") == {"50256": -100, "true": 1}


def test_aliases_are_copies_and_merges_yield_to_own_keys():
    data = parse("a: &a {x: [1], y: 2}\nb: {y: 3, <<: *a}\n---\n")
    assert data["b"] == {"x": [1], "y": 3}
    assert data["a"]["x"] is not data["b"]["x"]


def test_variables(monkeypatch):
    monkeypatch.setenv("RIG_KEY", "a: ${b}")
    assert parse("k: x${RIG_KEY} $${RIG_KEY} $5") == {"k": "xa: ${b} ${RIG_KEY} $5"}


def laughs(first, item):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {item.replace('#', f'*a{n}')}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "p.yaml:3: 'a' is already set on line 1"),
        ('{"a": 1,\n"a": 2}', "p.yaml:2: 'a' is already set"),
        ("a:\n\tb: 1", "p.yaml:2: .*not tabs"),
        ("a: 1\n---\nb: 1", "second document"),
        ("a: !!python/name:os.getcwd ''", "tags are not supported"),
        ("a: &a [*a]", "no finished anchor"),
        ("a: {{b}}", "a key must be text"),
        ("a: 1\nb: \x1b", "p.yaml:2: .*U\\+001B"),
        ("\na: ${RIG_UNSET}", "p.yaml:2: .*RIG_UNSET is not set"),
        ("a: ${A:-b}", "write .{NAME}"),
        ("a: {b: ${A}}", "variable in quotes"),
        pytest.param("[" * 500_000, "deeper than the limit", id="deep"),
        pytest.param(laughs("x", "[#, #, #, #]"), "aliases expand", id="wide aliases"),
        pytest.param(laughs("x", "[#]"), "aliases expand", id="deep aliases"),
        pytest.param(laughs("x" * 500_000, "[#, #]"), "expand past 4 MiB", id="long aliases"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(TokenrigError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"#" * (MAX_BYTES + 1), "1 MiB"), (b"a: 1\nb: \xe9", ":2: not UTF-8")],
    ids=["big", "latin"],
)
def test_unusable_files(tmp_path, content, message):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(TokenrigError, match=message):
        read_document(tmp_path / "p")


TEXT = st.text(max_size=20).filter(lambda text: "${" not in text)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(1e-50, 1e50) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None)
@given(VALUES, st.sampled_from([None, 2, "\t"]), st.booleans())
def test_json_reads_back(value, indent, ascii_only):
    assert parse(json.dumps({"a": value}, indent=indent, ensure_ascii=ascii_only)) == {"a": value}


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from([*"[]{}:,-&*!|>'\"#%?\\\n\t $", ": ", "a: ", "<<: ", "---\n", "s3cret"]), max_size=14))
def test_any_text_is_read_or_refused_in_one_line(parts):
    try:
        parse("".join(parts))
        message = "p.yaml"
    except TokenrigError as error:
        message = str(error)
    assert message.startswith("p.yaml")
    assert "\n" not in message
    assert "s3cret" not in message or "already set" in message or "variable" in message


def test_without_variables_every_dollar_is_text():
    text = '{"${KEY}": ["${UNSET}", "$${x", "${"]}'
    assert parse_document(text, "F", variables=False).data == {"${KEY}": ["${UNSET}", "$${x", "${"]}
