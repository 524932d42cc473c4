"""A server that has passed its checks, with workers ready to load it and a run directory to fill."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tokenrig.deploy.supervisor import Running
from tokenrig.errors import TokenrigError
from tokenrig.load.cache_reset import reset_cache
from tokenrig.load.clock import Clock
from tokenrig.load.coordinator import Coordinator, Watcher
from tokenrig.load.crew import Crew, LocalCrew
from tokenrig.load.machine import describe_machine, usable_cpus
from tokenrig.load.messages import Job
from tokenrig.load.output_check import check_output
from tokenrig.load.ports import check_ports
from tokenrig.load.preflight import Inspection, check_context, inspect_targets
from tokenrig.load.route import Route
from tokenrig.load.scrape.scraper import Scraper
from tokenrig.load.scrape.sources import Sources
from tokenrig.load.sizing import check_file_limit, default_workers
from tokenrig.load.vigil import Vigil
from tokenrig.plan.load import Load, Stage
from tokenrig.plan.schema import Plan
from tokenrig.plan.secrets import public_plan, scrub
from tokenrig.record.model import WARMUP, Finding, Manifest, RunEnd
from tokenrig.record.progress import View
from tokenrig.record.writer import RunWriter
from tokenrig.runner.deploying import completed, deployed_in, inspect_deployment, rehearse
from tokenrig.runner.signals import Signals
from tokenrig.runner.sources import OpenWorkload, open_workload
from tokenrig.version import __version__
from tokenrig.workload.conversation import Source
from tokenrig.workload.reuse import Reuse
from tokenrig.workload.schedule import make_schedule

_USER_STAMPS = Finding(
    "user_stamps",
    "Arrival times were taken in user space, not by the kernel, so they include tokenrig's own delay in reading",
    "timing_error_ms bounds that delay. For exact times, run on Linux, outside gVisor, without --stamps user.",
)


@dataclass
class Session:
    plan: Plan
    routes: tuple[Route, ...]
    source: Source
    stages: list[Stage]
    manifest: Manifest
    coordinator: Coordinator
    scraper: Scraper
    deployment: Running | None
    summaries: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def writer(self) -> RunWriter:
        return self.coordinator.writer

    def warm_up(self, like: Stage) -> None:
        if stage := self.plan.load.warmup(like):
            self._load(WARMUP, stage)

    def measure(self, stage: Stage, watcher: Watcher | None = None) -> dict[str, Any] | None:
        """Run the next stage and return its summary, or None if the run has ended."""
        index = len(self.summaries)
        if self.plan.load.reset_cache and not self.coordinator.should_end():
            self._reset_cache()
        if not self._load(index, stage, watcher):
            return None
        # These bring numpy and pyarrow, which the first request should not wait for.
        from tokenrig.analysis.summary import summarize_stage
        from tokenrig.record.reader import StoredRun

        self.summaries[index] = summary = summarize_stage(StoredRun(self.writer.path), index)
        self.coordinator.view.stage_done(summary)
        return summary

    def rest(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.coordinator.should_end():
            time.sleep(min(left, 0.1))

    def _reset_cache(self) -> None:
        for route in self.routes:
            try:
                reset_cache(route)
                self.coordinator.reuse.forget()
            except TokenrigError as error:
                seen = scrub(f"Before stage {len(self.summaries) + 1}: {error}", self.coordinator.secrets)
                self.manifest.findings.append(Finding("cache_not_reset", seen, "That stage may have met a warm cache."))

    def _load(self, index: int, stage: Stage, watcher: Watcher | None = None) -> bool:
        if self.coordinator.should_end():
            return False
        schedule = make_schedule(index, stage, self.source, self.plan.seed)
        with self.scraper.watching(index):
            return self.coordinator.run_stage(schedule, stage.described(), len(self.manifest.stages) or None, watcher)


@contextlib.contextmanager
def open_session(
    plan: Plan, view: View, signals: Signals, heaviest: Stage | None = None, running: Running | None = None
) -> Iterator[Session]:
    """On leaving, the manifest says how the run ended, and no process is left.

    A caller that chooses its stages as it goes gives the `heaviest` that it may ask for. One that has already
    started the plan's deployment gives it as `running`, and stops it itself.
    """
    if not (plan.target.every_url or plan.deployment):
        raise TokenrigError("there is no server to measure; give --url http://HOST:PORT, or --sim for the simulator")
    salt = plan.salt or secrets.token_hex(4)
    plan = plan.model_copy(update={"salt": salt})
    sized = plan.model_copy(update={"load": Load(stages=[heaviest])}) if heaviest else plan
    with contextlib.ExitStack() as stack:
        # The workers start first, and import while the server is being checked.
        crew = stack.enter_context(contextlib.closing(_start_crew(plan, sized.load)))
        workers = len(crew.workers)
        writer = None
        if plan.deployment and not running:
            if plan.deployment.engine != "sim":
                rehearse(sized, workers)
            writer = stack.enter_context(contextlib.closing(RunWriter.create(plan.out)))
            running = stack.enter_context(deployed_in(writer, plan, view.note, signals.reason))
        if running:
            plan = completed(plan, running, view.note)
            server = inspect_deployment(plan, running, salt, view.note)
        else:
            server = inspect_targets(plan, salt=salt, notify=view.note)
        workload = stack.enter_context(
            open_workload(
                sized,
                server.tokenizer,
                server.writer,
                added_tokens=server.added_tokens,
                context_length=server.room,
                notify=view.note,
            )
        )
        source = workload.source
        check_context(server, source.longest)
        check_file_limit(workload.stages, workers, len(server.routes), crew.file_limit)
        check_ports(workload.stages, server.routes, len(crew.nodes) or 1)
        with running.first_requests() if running else contextlib.nullcontext():
            checked = list(check_output(plan, server.routes, server.secrets, "before"))
        if any(reply.problem for reply in checked):
            view.note("The output check failed before the load, so this run will fail.")
        if plan.load.reset_cache:
            try:
                for route in server.routes:
                    reset_cache(route)
            except TokenrigError as error:
                raise TokenrigError(scrub(str(error), server.secrets)) from None
        processes = running.layout.processes if running else []
        named = {process.name: process.metrics_url for process in processes if process.metrics_url}
        sources = Sources(plan, server.routes, server.server.get("software"), server.secrets, named)
        stack.callback(sources.close)
        job = Job(
            0,
            workers,
            server.route,
            source,
            workload.writer,
            plan.load.stamps == "auto",
            plan.keep_text,
            others=server.others,
            sticky=plan.target.balance == "sticky",
        )
        try:
            kernel_stamps = crew.brief(job)
        except TokenrigError as error:
            raise TokenrigError(scrub(str(error), server.secrets)) from None

        signals.saving = True
        epoch_ns = time.monotonic_ns()
        manifest = _manifest(plan, workload, server, workers, kernel_stamps)
        if crew.nodes:
            manifest.client["nodes"] = crew.nodes
        manifest.output_check = checked
        if heaviest:
            manifest.stages = []
        if running:
            manifest.server["deployment"] = running.described()
        writer = writer or stack.enter_context(contextlib.closing(RunWriter.create(plan.out)))
        _begin_run(writer, manifest)
        for finding in manifest.findings:
            view.finding(finding)
        vigil = Vigil(server.routes, tolerant=plan.max_failures != 0)
        coordinator = Coordinator(
            crew,
            Clock(epoch_ns),
            writer,
            view,
            vigil,
            Reuse(source),
            server.tokenizer,
            server.secrets,
            lambda: signals.reason() or _crash_end(running),
        )
        coordinator.await_ready()
        manifest.server |= sources.settle()
        manifest.findings += sources.findings
        with contextlib.suppress(OSError):  # the first stage will meet the same fault, and report it
            writer.write_manifest(manifest)
        scraper = Scraper(sources, plan.server_metrics.interval, coordinator, manifest.findings, plan.expects_transfer)
        yield Session(plan, server.routes, source, workload.stages, manifest, coordinator, scraper, running)
        manifest.output_check += check_output(plan, server.routes, server.secrets, "after", coordinator.should_end)
        if running:
            _account_for_crash(running, coordinator)
        manifest.end = coordinator.end or RunEnd("finished")
        # Without its end, the run reads as killed, which is the nearest truth when nothing can be written.
        with contextlib.suppress(OSError):
            writer.write_last_manifest(manifest)


def _start_crew(plan: Plan, load: Load) -> Crew:
    stages = load.resolved_stages(bool(plan.workload.data))
    if plan.load.ray:
        from tokenrig.load.cluster.crew import RayCrew

        return RayCrew(plan.load.ray, plan.load.workers, stages)
    return LocalCrew(range(plan.load.workers or default_workers(stages, usable_cpus() - bool(plan.deployment))))


def _crash_end(running: Running | None) -> RunEnd | None:
    crash = running.crash() if running else None
    return RunEnd("server_died", crash.partition("\n")[0]) if crash else None


def _account_for_crash(running: Running, coordinator: Coordinator) -> None:
    """A crash says more than the failed requests that came of it, and counts even if it came with the last reply."""
    if coordinator.end and coordinator.end.reason != "server_died":
        return
    if crash := running.crash_behind_error() if coordinator.end else running.crash():
        coordinator.end = _crash_end(running)
        for line in crash.split("\n"):
            coordinator.view.note(line)


def _begin_run(writer: RunWriter, manifest: Manifest) -> None:
    try:
        writer.write_manifest(manifest)
    except OSError as error:
        writer.discard()
        raise TokenrigError(f"cannot write to {writer.path}: {error.strerror}; give --out another folder") from None


def _manifest(plan: Plan, workload: OpenWorkload, server: Inspection, workers: int, kernel_stamps: bool) -> Manifest:
    route = server.route
    stored_plan = public_plan(plan)
    stored_plan.setdefault("target", {})["model"] = route.model
    # Lengths that were given are kept even where they equal the defaults, since they override a data file's.
    lengths = {"input_tokens", "output_tokens"}
    kept = lengths & plan.workload.model_fields_set if plan.workload.data else lengths
    stored_plan["workload"] = plan.workload.model_dump(mode="json", include=kept) | stored_plan.get("workload", {})
    traffics = [plan.workload, *(plan.workload.mix or ())]
    return Manifest(
        tokenrig=__version__,
        started_at=datetime.now(UTC).isoformat(),
        plan=stored_plan,
        seed=plan.seed,
        salt=plan.salt or "",
        simulated=server.simulated,
        machine=describe_machine(),
        server=server.server,
        client={
            "workers": workers,
            "stamps": "kernel" if kernel_stamps else "user",
            "prompt_lengths": workload.writer.method,
            "distinct_conversations": workload.source.size,
            "has_data": any(traffic.data for traffic in traffics),
            "has_media": any(traffic.images or traffic.audio or traffic.video for traffic in traffics),
            **({"expect_transfer": True} if plan.expects_transfer else {}),
            "template_tokens": server.template_tokens,
            "api": route.api,
            "stream": route.options.stream,
            "ignore_eos": route.options.ignore_eos,
            "include_usage": route.options.include_usage,
            "max_tokens_field": route.options.max_tokens_field,
            "keep_alive": route.keep_alive and not route.server_hangs_up,
            "timeout_s": route.timeout,
            "stall_timeout_s": route.stall_timeout,
        },
        stages=[stage.described() for stage in workload.stages],
        findings=server.findings + workload.findings + ([] if kernel_stamps else [_USER_STAMPS]),
    )
