"""Connecting from several addresses."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.netns import hosts
from support.servers import answer

from tokenrig.errors import TokenrigError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")

# It answers no measured request until all are in flight, so a run ends only if it held them all at once.
_GATHERING_SERVERS = """
import contextlib, sys, threading
from support.servers import Scripted, answer

together = threading.Barrier(int(sys.argv[1]), timeout=30)
script = lambda call: (together.wait(), answer(call))
with contextlib.ExitStack() as stack:
    servers = [stack.enter_context(Scripted(script, host=sys.argv[2])) for _ in "ab"]
    print(*(server.url for server in servers), flush=True)
    sys.stdin.read()
"""


def test_new_connections_take_the_addresses_in_turn(cli, scripted):
    seen = []

    def script(call):
        seen.append(call.sock.getpeername()[0])
        answer(call)

    flags = ("--source-address", "127.0.0.2,127.0.0.3", "--source-address", "127.0.0.4", "--no-keep-alive")
    run = cli.run("--url", scripted(script).url, *flags, "--concurrency", 1, "--requests", 6)
    assert run.code == 0, run.output
    assert Counter(seen) == {"127.0.0.2": 2, "127.0.0.3": 2, "127.0.0.4": 2}


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        ("127.0.0.2,192.0.2.1", "192.0.2.1 is not a usable address of this machine"),
        ("::1", "::1 is (IPv6, but .* has only IPv4|not a usable)"),
        ("127.0.0.2,::1", "mixes IPv4 and IPv6"),
        ("127.0.0.2,127.0.0.2", "twice"),
        ("0.0.0.0", "one interface"),
        ("localhost", "expected an IP address"),
    ],
)
def test_bad_addresses_are_refused_before_the_load(measure, scripted, addresses, message):
    server = scripted()
    with pytest.raises(TokenrigError, match=message):
        measure(server.url, target={"source_addresses": addresses})
    assert not server.calls


def test_more_addresses_hold_more_connections_than_one_can(stack, tmp_path):
    client, server = stack.enter_context(hosts(2))
    client.ip("address add 10.77.0.11/24 dev eth0", "address add 10.77.0.12/24 dev eth0")
    narrow = "echo 40000 40039 > /proc/sys/net/ipv4/ip_local_port_range"
    subprocess.run([*client.wrapper, "sh", "-c", narrow], check=True)
    command = [*server.wrapper, sys.executable, "-c", _GATHERING_SERVERS, "120", server.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes))
    urls = [word for url in servers.stdout.readline().split() for word in ("--url", url)]

    def run(*flags):
        load = ("--concurrency", "120", "--requests", "120", "--workers", "1", "--out", tmp_path / "run")
        command = [*client.wrapper, sys.executable, "-m", "tokenrig", "run", *urls, *load, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=90)

    one = run()
    assert one.returncode == 2
    assert "needs 60 connections to one destination, but one source address has 40 ports" in one.stderr
    # Two addresses have 80 ports, so 120 connections also show that the servers share them.
    two = run("--source-address", "10.77.0.11,10.77.0.12")
    assert two.returncode == 0, two.stdout + two.stderr
    assert json.loads((tmp_path / "run/summary.json").read_text())["stages"][0]["requests"]["succeeded"] == 120
