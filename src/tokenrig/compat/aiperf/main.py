"""`tokenrig compat aiperf profile`."""

import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenrig.compat.aiperf import layout
from tokenrig.compat.aiperf.catalog import GOODPUT_TAGS
from tokenrig.compat.aiperf.early_end import EarlyEnd
from tokenrig.compat.aiperf.flags import parse_flags
from tokenrig.compat.aiperf.pairs import goodput_limits
from tokenrig.compat.aiperf.translate import notes, to_plan
from tokenrig.compat.common import SIGNALLED, error_status, exit_status, run_beside, show, warn
from tokenrig.errors import TokenrigError
from tokenrig.plan.schema import Plan
from tokenrig.report.live import PlainView

if TYPE_CHECKING:
    from tokenrig.compat.aiperf.phase import Blocks


def main(tool: str, args: list[str], strict: bool) -> int:
    try:
        if args[:1] != ["profile"]:
            raise TokenrigError(f"only `{tool} profile` is supported; see `tokenrig compat {tool} profile --help`")
        return _profile(parse_flags(args[1:]), strict)
    except TokenrigError as error:
        return error_status(error, strict)
    except OSError as error:
        warn(f"cannot write {error.filename or 'the exports'}: {error.strerror}; give --artifact-dir another folder")
        return 3 if strict else 1


def _profile(flags: Namespace, strict: bool) -> int:
    limits = goodput_limits(flags.goodput)
    if unknown := [tag for tag in limits if tag not in GOODPUT_TAGS]:
        raise TokenrigError(f"--goodput: unknown metric {unknown[0]}; use one of {', '.join(GOODPUT_TAGS)}")
    cells = layout.cells_of(flags)
    plans = {cell.name: to_plan(cell.flags) for cell in cells}
    for note in notes(cells[0].flags):
        warn(note)
    base = layout.base_folder(cells[0].flags)
    results: dict[str, list[Blocks | str]] = {name: [] for name in plans}
    statuses: list[int] = []
    for cell, trial in layout.in_order(cells, flags):
        if statuses:
            time.sleep(flags.profile_run_cooldown_seconds)
        folder = layout.run_folder(base, cell, trial)
        status, result = _run(plans[cell.name], cell.flags, limits, folder, trial, strict)
        if status > SIGNALLED:
            return status
        statuses.append(status)
        results[cell.name].append(result)
    if len(statuses) > 1:
        from tokenrig.compat.aiperf.aggregate import write_aggregate

        for cell in cells:
            write_aggregate(layout.aggregate_folder(base, cell), results[cell.name], flags.confidence_level)
    return min(filter(None, statuses), default=0)


def _run(
    plan: Plan, flags: Namespace, limits: dict[str, float], folder: Path, trial: int, strict: bool
) -> tuple[int, "Blocks | str"]:
    """The exit status, and the metrics or why the run failed."""
    files = layout.export_files(folder, flags.profile_export_file)
    watch = EarlyEnd(flags.failed_request_threshold, max(flags.concurrency or 0, 10), flags.benchmark_grace_period)
    run = run_beside(plan, folder, PlainView(), watch.measure)
    # This brings numpy and pyarrow, which the first request should not wait for.
    from tokenrig.compat.aiperf.exports import write_exports

    ended = run.summary["ended"]
    incomplete = watch.too_many_failures if ended["reason"] == "finished" else ended["message"] or ended["reason"]
    files.summary.parent.mkdir(parents=True, exist_ok=True)
    blocks, console = write_exports(run, plan, flags, limits, files, trial, incomplete)
    show(f"{console}\nCSV Export: {files.table.absolute()}\nJSON Export: {files.summary.absolute()}")
    for stage in run.summary["stages"]:
        if cut := stage["requests"]["cancelled"] - _planned(blocks, stage["requests"]["failed"]):
            warn(f"{cut} requests were still in flight when the run was ended, and are not in the exports")
    failure = incomplete or (None if "request_count" in blocks else "no request succeeded")
    if failure:
        warn(f"the run failed: {failure}")
    own = run.exit_code if run.exit_code > SIGNALLED else int(bool(failure))
    return exit_status(run, own, strict), failure or blocks


def _planned(blocks: "Blocks", failed: int) -> int:
    """The cancellations that --request-cancellation-rate asked for."""
    return int(blocks.get("error_request_count", {}).get("avg", 0)) - failed
