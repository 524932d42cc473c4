"""Which of several servers gets a call, and how many connections each needs."""

import math

from tokenrig.workload.draws import uniforms


def choose_target(conversation: int, call: int, targets: int, sticky: bool) -> int:
    """Each round of `targets` conversations visits every server once.

    A round starts at a drawn server. With a fixed order, anything else that repeats (prefix groups, a mix, a file's
    rows, the workers' shares) could always meet the same one.
    """
    if targets == 1:
        return 0
    start = int(uniforms(0, "target", conversation // targets)[0] * targets)
    return (start + conversation + (0 if sticky else call)) % targets


def share_of(connections: int, targets: int) -> int:
    """One server's part, with room for the chance that it has more than its share of the calls in flight."""
    even = connections / targets
    return min(connections, math.ceil(even + 3 * math.sqrt(even)))
