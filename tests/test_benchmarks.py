"""The coordinator's and the summary's benchmarks still fit the package. No speed is judged."""

from support.benchmarks import benchmark

from tokenrig import open_run


def test_the_coordinators_benchmark_stores_what_it_sends(tmp_path):
    _, sent, stored = benchmark("coordinator")["cpu_seconds"](tmp_path, events=16, reports=3)
    assert 0.9 * sent < stored < 1.1 * sent


def test_the_large_run_opens_whole(tmp_path):
    benchmark("summarise")["make_run"](tmp_path, requests=30, events=4)
    assert [len(times) for times in open_run(tmp_path).requests()["event_ns"].to_pylist()] == [4] * 30
