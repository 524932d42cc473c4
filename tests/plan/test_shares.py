"""A figure that is exactly at a limit written as a percentage."""

from tokenrig.plan.checks import allowed_failures, parse_check


def test_a_share_at_its_limit_is_neither_over_nor_under_it():
    for count in range(1001):
        percent = f"{count / 10}%"
        holds = [parse_check(f"goodput {sign} {percent}").holds_for(count / 1000) for sign in ("<", "<=", ">=", ">")]
        assert holds == [False, True, True, False], percent
        assert allowed_failures(percent, 1000) == count, percent
