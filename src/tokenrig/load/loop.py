"""The measuring loop: poll, read, send what is due, and do everything else in short slices between polls."""

import gc
import time
from collections.abc import Sequence

from tokenrig.load.chain import Supply
from tokenrig.load.channel import Channel
from tokenrig.load.clock import STAMP_SPACE, Clock
from tokenrig.load.connection import BAD_BYTES, READ_SIZE, Broken, Connection
from tokenrig.load.dialer import Dialer
from tokenrig.load.leases import make_leased_pacer
from tokenrig.load.ledger import Ledger
from tokenrig.load.messages import Job, Report, Stop
from tokenrig.load.pacing import NEVER, make_pacer
from tokenrig.load.poller import READABLE, Poller
from tokenrig.load.pool import Pools
from tokenrig.load.traffic import Traffic
from tokenrig.record.model import WorkerHealth
from tokenrig.workload.schedule import Schedule

# How often sockets are looked at while requests are in flight. It is also the bound on a merged stamp's error.
_POLL_NS = 500_000
_IDLE_NS = 10_000_000
_SHORTEST_SLEEP_NS = 20_000
_REPORT_NS = 200_000_000
# Small batches keep each pause short, here and in a coordinator that shares our core.
_REPORT_RECORDS = 48
# Each report also has a fixed cost, so a full batch goes early only 25 ms after the last.
_REPORT_EARLY_NS = _REPORT_NS - 25_000_000
# Chores wait for a gap between sends until this many are put off, or for this long. Then they get a third of the time.
_MOST_PUT_OFF = 1024
_MOST_VISIT_DELAY_NS = 1_000_000_000
# Past these backlogs, clearing them comes before sending. The lateness then shows, and memory stays bounded.
_MOST_UNDECODED = 4096
_MOST_UNREPORTED_BYTES = 128 << 20
_LOOK_NS_PER_CALL = 200_000
_CONNECT_PATIENCE_NS = 2_000_000_000


class StageLoop:
    def __init__(
        self, job: Job, schedule: Schedule, ledger: Ledger, dialers: Sequence[Dialer], poller: Poller, clock: Clock
    ) -> None:
        self._clock, self._poller, self._kernel_stamps = clock, poller, job.kernel_stamps
        make = make_leased_pacer if job.leased else make_pacer
        self._pacer = pacer = make(schedule, job.source, job.worker, job.workers, ledger)
        self._pools = Pools(dialers, poller, clock, pacer.slots, pacer.spares)
        self._supply = Supply(job, schedule, [dialer.head for dialer in dialers], pacer.foreseen, max(pacer.slots, 64))
        self._traffic = Traffic(job, schedule, clock, self._pools.each, pacer, self._supply)
        self._health = WorkerHealth(job.worker)
        self._seen_empty_ns = clock.now()
        self._cpu_start_s = 0.0
        self._may_nap = False
        self._waiting_since_ns: int | None = None
        self._look_at_ns = self._collect_at_ns = 0

    def prepare(self) -> None:
        """Build the first requests and open connections, for as long as the server keeps accepting them."""
        while self._supply.prepare_one():
            pass
        gc.collect()
        pools, clock = self._pools, self._clock
        most_ready, give_up = 0, clock.now() + _CONNECT_PATIENCE_NS
        while (now := clock.now()) < give_up:
            while self._add_spare(now):
                pass
            if not pools.opening:
                break
            self._poller.wait(0.01)
            self._read_sockets()
            if pools.ready > most_ready:
                most_ready, give_up = pools.ready, now + _CONNECT_PATIENCE_NS
        gc.freeze()

    def run(self, start_ns: int, channel: Channel) -> None:
        traffic, health, now_ns = self._traffic, self._health, self._clock.now
        traffic.begin(start_ns)
        self._clock.follow_wall_clock()
        self._cpu_start_s = time.process_time()
        deadline, report_at = traffic.deadline_ns, now_ns() + _REPORT_NS
        self._seen_empty_ns = min(now_ns(), start_ns)
        while not (traffic.finished or channel.closed):
            previous_poll = self._seen_empty_ns
            self._read_sockets()
            polled = self._seen_empty_ns
            if polled - previous_poll > health.longest_stall_ns:
                health.longest_stall_ns = polled - previous_poll
            next_poll = polled + _POLL_NS

            now = now_ns()
            send_at = traffic.next_send_ns
            if len(traffic.ended) < _MOST_UNDECODED and channel.backlog < _MOST_UNREPORTED_BYTES:
                slice_end = now + _POLL_NS
                while send_at <= now < slice_end:
                    traffic.send_next(now)
                    self._may_nap = False
                    now, send_at = now_ns(), traffic.next_send_ns
            else:
                send_at = NEVER
            if now >= deadline and send_at > now:
                deadline = NEVER
                traffic.pass_deadline()

            if len(traffic.ended) > _MOST_PUT_OFF or now - traffic.next_visit_ns > _MOST_VISIT_DELAY_NS:
                slice_end = now + max(_POLL_NS, now - polled) // 2
            else:
                slice_end = min(send_at, now + _POLL_NS // 2)
            busy = True
            while busy and now < slice_end:
                busy = self._do_a_chore(now)
                now = now_ns()
            if now >= report_at or (len(traffic.records) >= _REPORT_RECORDS and now >= report_at - _REPORT_EARLY_NS):
                self._report(channel, done=False)
                now = now_ns()
                report_at = now + _REPORT_NS
            elif channel.backlog:
                channel.flush()

            if not busy:
                wake = next_poll if traffic.in_flight else now + _IDLE_NS
                self._sleep(min(wake, traffic.next_send_ns, deadline) - now)
        self._report(channel, done=True)

    def close(self) -> None:
        self._pools.close()
        gc.unfreeze()

    def _read_sockets(self) -> None:
        seen_empty_ns, self._seen_empty_ns = self._seen_empty_ns, self._clock.now()
        connections = self._pools.by_fd
        ready = self._poller.ready()
        self._may_nap = self._kernel_stamps and bool(ready)
        for fd, state in ready:
            connection = connections[fd]
            framing = connection.framing
            try:
                if state == READABLE and framing.flowing:
                    # The fast path: a read that holds one whole chunk is stored, and nothing more.
                    recvmsg, feed = connection.recvmsg, connection.feed
                    try:
                        data, ancillary, _, _ = recvmsg(READ_SIZE, STAMP_SPACE)
                    except BlockingIOError:
                        continue
                    except OSError as error:
                        raise connection.lost(error) from None
                    if ancillary:
                        try:
                            feed(data)
                        except BAD_BYTES as error:
                            connection.refuse(error)
                        stamps = framing.stamps
                        stamps.append(ancillary[0][2])
                        if len(stamps) == len(framing.pieces) and framing.flowing and len(data) < READ_SIZE:
                            continue
                        connection.settle(len(data), seen_empty_ns)
                    else:
                        connection.received(data, None, seen_empty_ns)
                else:
                    connection.on_ready(state, seen_empty_ns)
                self._follow_up(connection)
            except Broken as broken:
                if connection.exchange:
                    self._traffic.end(connection.exchange, broken.with_traceback(None))
                else:
                    self._pools.owner(connection).spare_was_lost(connection, self._seen_empty_ns)

    def _follow_up(self, connection: Connection) -> None:
        exchange, framing = connection.exchange, connection.framing
        if exchange is None:
            if connection.ready and not connection.idle_since_ns:
                self._pools.owner(connection).spare_is_ready(connection, self._clock.now())
        elif exchange.request is not None:
            if connection.ready:
                self._traffic.connected(connection, exchange)
        elif framing.complete:
            self._traffic.end(exchange, None)
            return
        elif framing.pieces and len(framing.pieces[-1]) > READ_SIZE // 2:
            # A flood would outgrow memory before its next visit.
            self._traffic.decode(exchange, self._seen_empty_ns)
            self._may_nap = False
        if connection.sending:
            self._may_nap = False

    def _do_a_chore(self, now: int) -> bool:
        traffic = self._traffic
        if traffic.ended:
            traffic.conclude_next()
        elif traffic.next_visit_ns <= now:
            traffic.visit_next(now)
        else:
            return self._add_spare(now) or self._supply.prepare_one() or self._pools.drop_one_if_stale(now)
        return True

    def _add_spare(self, now: int) -> bool:
        return not self._pacer.exhausted and self._pools.add_spare(now)

    def _sleep(self, nanoseconds: int) -> None:
        if nanoseconds < _SHORTEST_SLEEP_NS:
            return
        if self._may_nap:
            # The kernel stamps what arrives meanwhile, and reading it in one go costs less than waking for each.
            time.sleep(nanoseconds / 1e9)
        else:
            self._poller.wait(nanoseconds / 1e9)

    def _look_for_waits(self) -> None:
        # This goes through every call in flight, so it is done less often than reports are sent.
        if self._seen_empty_ns >= self._look_at_ns:
            self._look_at_ns = self._seen_empty_ns + _REPORT_NS + _LOOK_NS_PER_CALL * len(self._traffic.in_flight)
            self._waiting_since_ns = self._traffic.waiting_since_ns()

    def _report(self, channel: Channel, done: bool) -> None:
        traffic, health = self._traffic, self._health
        self._look_for_waits()
        if self._kernel_stamps:
            health.clock_step_ns = max(health.clock_step_ns, self._clock.follow_wall_clock())
        health.cpu_s = time.process_time() - self._cpu_start_s
        channel.send(
            Report(
                traffic.records,
                traffic.uncounted,
                traffic.started,
                len(traffic.in_flight),
                self._waiting_since_ns,
                traffic.last_outputs_ns,
                health,
                done,
            )
        )
        traffic.records, traffic.uncounted = [], {}
        if self._seen_empty_ns >= self._collect_at_ns:
            self._collect_at_ns = self._seen_empty_ns + _REPORT_NS
            gc.collect(0)
        if not done and isinstance(message := channel.receive(), Stop):
            traffic.stop(message.kind)
