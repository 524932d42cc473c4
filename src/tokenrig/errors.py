"""The errors that users are meant to see."""


class TokenrigError(Exception):
    """Nothing was measured: a bad plan or data file, or a server that could not be used.

    The message is one line that names the cause and the fix.
    """
