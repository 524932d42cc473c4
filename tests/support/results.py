"""Short views of a run, from the Python API or the command."""


def stage(run, index=0):
    return run.summary["stages"][index]


def outcome(run, index=0):
    """How many requests succeeded, and how many failed of each kind."""
    figures = stage(run, index)
    failures = {kind: failure["count"] for kind, failure in figures["failures"].items()}
    return {"ok": figures["requests"]["succeeded"], **failures}


def finding_kinds(figures):
    return {finding["kind"] for finding in figures["findings"]}


def rows(run):
    return sorted(run.requests().to_pylist(), key=lambda row: (row["stage"], row["conversation"], row["call"]))
