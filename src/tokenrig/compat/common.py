"""What acting as any other tool involves."""

import os
from collections.abc import Callable
from itertools import count
from pathlib import Path

from tokenrig.plan.schema import Plan
from tokenrig.record.progress import View
from tokenrig.report.live import PlainView
from tokenrig.runner.result import Run
from tokenrig.runner.run import run_plan


def warn(text: str) -> None:
    PlainView().note(f"tokenrig: {text}")


def run_beside(plan: Plan, folder: Path, view: View, runner: Callable[[Plan, View], Run] = run_plan) -> Run:
    """Run the plan into a new run directory in the tool's output folder, and say what the tool's files cannot."""
    names = ("tokenrig-run" + (f"-{number}" if number > 1 else "") for number in count(1))
    out = next(folder / name for name in names if not os.path.lexists(folder / name))
    run = runner(plan.model_copy(update={"out": str(out)}), view)
    if run.summary["simulated"]:
        warn("SIMULATED: these numbers come from the simulator, not from a real engine")
    for number, stage in enumerate(run.summary["stages"], 1):
        for finding in stage["findings"]:
            mark = "INVALID, " if finding.get("invalidates") else ""
            warn(f"{mark}stage {number}: {finding['seen']} {finding['advice']}")
    warn(f"{run.summary['verdict']['text']} The full run is in {run.path}")
    return run


def exit_status(run: Run, own: int, strict: bool) -> int:
    """The tool's own status, or in strict mode tokenrig's, where an invalid stage is no answer either."""
    if not strict:
        return own
    return run.exit_code or (own if all(stage["valid"] for stage in run.summary["stages"]) else 3)
