import itertools
import os
import statistics

import pytest

from tokenrig.load.machine import usable_cpus
from tokenrig.plan.load import Load
from tokenrig.workload.schedule import make_schedule
from tokenrig.workload.synthetic import Synthetic


def due_s(seed=0, **load):
    source = Synthetic(8, 4, 0)
    schedule = make_schedule(0, Load(**load).resolved_stages()[0], source, seed)
    times = [due / 1e9 for due in schedule.due_times(source)]
    assert len(times) == schedule.planned
    return times


@pytest.mark.parametrize(
    ("load", "times"),
    [
        ({"rate": 4, "duration": 1}, [0, 0.25, 0.5, 0.75]),
        ({"rate": 4, "requests": 2, "duration": 1}, [0, 0.25]),
        ({"rate": 2, "requests": 9, "duration": 1}, [0, 0.5]),
        ({"rate": 0.1, "duration": 1}, [0]),
        ({"rate": 100, "duration": 0.29}, [n / 100 for n in range(29)]),
        ({"rate": 2, "duration": 5, "ramp": 4}, [0, 2, 8**0.5, 12**0.5, 4, 4.5]),
    ],
)
def test_constant_arrivals(load, times):
    assert due_s(arrival="constant", **load) == pytest.approx(times)


@pytest.mark.parametrize(("shape", "variation"), [(None, 1), (0.25, 2), (1, 1), (4, 0.5)])
def test_random_arrivals_keep_their_rate_and_shape(shape, variation):
    times = due_s(rate=200, duration=100, burstiness=shape)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert (len(times), min(gaps) >= 0, 99.5 < times[-1] <= 100) == (20_000, True, True)
    assert statistics.pstdev(gaps) * 200 == pytest.approx(variation, rel=0.05)


def test_a_ramp_sends_a_quarter_in_its_first_half():
    times = due_s(rate=200, duration=100, ramp=100)
    assert sum(due < 50 for due in times) / len(times) == pytest.approx(0.25, abs=0.02)


def test_the_seed_fixes_the_arrivals():
    assert due_s(1, rate=5, requests=9) == due_s(1, rate=5, requests=9) != due_s(2, rate=5, requests=9)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ({"other/cpu.max": "100000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_usable_cpus_follow_the_tightest_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in {"membership": "0::/pod/box\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path, tmp_path / "membership") == cpus
