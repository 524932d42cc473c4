import pytest

from tokenrig.wording import near_miss

KNOWN = ("run", "concurrency", "urls", "itl_ms", "Qwen3")


@pytest.mark.parametrize(
    ("written", "meant"),
    [("concurency", "concurrency"), ("rnu", "run"), ("itl", "itl_ms"), ("qwen", "Qwen3"), ("users", None), ("", None)],
)
def test_a_near_miss_is_a_slip_and_not_another_word(written, meant):
    assert near_miss(written, KNOWN) == meant
