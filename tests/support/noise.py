"""For tests whose subject is timing, on a machine that may pause any process at any moment."""

import contextlib
import functools

ATTEMPTS = 3


def retried(test):
    """A fault fails every attempt, and a pause only the one that it falls in."""

    @functools.wraps(test)
    def attempts(*args, **kwargs):
        for _ in range(ATTEMPTS - 1):
            with contextlib.suppress(AssertionError):
                return test(*args, **kwargs)
        return test(*args, **kwargs)

    return attempts
