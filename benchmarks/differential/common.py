"""What the differential runs share: one server for both tools, and ways to compare what they send and write.

with recorded_server() as server:
    run_tool([real, ..., server.url], folder)
    theirs = server.take_bodies()
    run_tool([*TOKENRIG, "compat", ...], folder)
    ours = server.take_bodies()
verdict = Verdict()
verdict.bodies(theirs, ours)
verdict.finish()
"""

import contextlib
import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections import Counter
from fnmatch import fnmatchcase
from types import SimpleNamespace
from urllib.parse import urlsplit

import httptools

TOKENRIG = [sys.executable, "-m", "tokenrig"]
TTFT_MS, ITL_MS = 50, 10
_NO_TELEMETRY = dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"), "1")
_CAPS = ("max_tokens", "max_completion_tokens")


class _Relay(socketserver.BaseRequestHandler):
    """Passes bytes on unchanged in both directions, and keeps each request's body."""

    def handle(self):
        parts = []
        parser = httptools.HttpRequestParser(
            SimpleNamespace(on_body=parts.append, on_message_complete=lambda: self._keep(parts))
        )
        with socket.create_connection(self.server.upstream) as upstream:
            replies = threading.Thread(target=_pump, args=(upstream, self.request), daemon=True)
            replies.start()
            _pump(self.request, upstream, parser.feed_data)
            replies.join()

    def _keep(self, parts):
        if parts:
            self.server.bodies.append(b"".join(parts))
            parts.clear()


def _pump(source, sink, watch=None):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
            if watch:
                watch(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class _Recorder(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = ("127.0.0.1", urlsplit(upstream_url).port)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.bodies = []

    def take_bodies(self):
        """The generation requests since the last call, without probes, which ask for at most two tokens."""
        bodies, self.bodies = [json.loads(body) for body in self.bodies], []
        return [body for body in bodies if "stream" in body and not any(body.get(cap) in (1, 2) for cap in _CAPS)]


@contextlib.contextmanager
def recorded_server(**settings):
    """The fixed-timing simulator behind a recording relay: `url`, `port` and `take_bodies()`."""
    options = json.dumps({"ttft_ms": TTFT_MS, "itl_ms": ITL_MS} | settings)
    command = [sys.executable, "-m", "tokenrig.sim", options, "--port", "0", "--exit-with-stdin"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as simulator,
        _Recorder(simulator.stdout.readline().split()[-1]) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def run_tool(command, folder, env=None):
    """Run it in that folder and return its stdout. A failure ends the script."""
    os.makedirs(folder, exist_ok=True)
    command, began = [str(part) for part in command], time.monotonic()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | _NO_TELEMETRY | (env or {}), capture_output=True, text=True, check=False
    )
    name = "tokenrig" if command[: len(TOKENRIG)] == TOKENRIG else os.path.basename(command[0])
    if done.returncode:
        sys.exit(f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}\n{name} exited with {done.returncode}")
    print(f"{name} took {time.monotonic() - began:.1f} s")
    return done.stdout


def without_words(value, key=None):
    if isinstance(value, dict):
        return {name: without_words(item, name) for name, item in value.items()}
    if key in ("prompt", "content", "text") and isinstance(value, str):
        return "<words>"
    if isinstance(value, list):
        is_ids = key == "prompt" and all(isinstance(item, int) for item in value)
        return f"<{len(value)} ids>" if is_ids else [without_words(item, key) for item in value]
    return value


def types_by_path(value, path="", found=None):
    """Every place in a JSON tree, such as `a.b[].c`, with the types seen there."""
    found = {} if found is None else found
    found.setdefault(path, set()).add(type(value).__name__)
    if isinstance(value, dict):
        for key, item in value.items():
            types_by_path(item, f"{path}.{key}" if path else key, found)
    elif isinstance(value, list):
        for item in value:
            types_by_path(item, f"{path}[]", found)
    return found


def _outermost(paths):
    return sorted(path for path in paths if not any(path.startswith((f"{other}.", f"{other}[")) for other in paths))


class Verdict:
    """Prints a line for each comparison; `finish` exits with 1 if any did not match."""

    def __init__(self):
        self.mismatches = 0

    def check(self, holds, text):
        self.mismatches += not holds
        print(f"{'ok      ' if holds else 'MISMATCH'} {text}")

    def equal(self, name, theirs, ours):
        self.check(theirs == ours, f"{name}: {ours}" if theirs == ours else f"{name}: theirs {theirs}, ours {ours}")

    def bodies(self, theirs, ours):
        """The same bodies apart from the words, as often, in any order."""
        a, b = (Counter(json.dumps(without_words(body), sort_keys=True) for body in side) for side in (theirs, ours))
        self.check(a == b and theirs, f"request bodies apart from the words: theirs {len(theirs)}, ours {len(ours)}")
        for side, extra in (("theirs", a - b), ("ours", b - a)):
            for body, count in extra.most_common(3):
                print(f"           only {side}, {count} times: {body[:600]}")

    def shape(self, name, theirs, ours, known_gaps=()):
        """The same keys and types. `known_gaps` are patterns of paths, such as `http_*`, that may differ."""
        a, b = ({path: kinds for path, kinds in types_by_path(side).items() if path} for side in (theirs, ours))
        different = _outermost({path for path in a.keys() | b.keys() if a.get(path) != b.get(path)})
        gaps = {path: next((gap for gap in known_gaps if _matches(path, gap)), None) for path in different}
        wrong = [path for path in different if not gaps[path]]
        same = sum(a[path] == b.get(path) for path in a)
        self.check(not wrong, f"{name}: {same} keys with the same types, {len(wrong)} different")
        for path in wrong:
            print(
                f"           {path}: theirs {sorted(a.get(path, ['absent']))}, ours {sorted(b.get(path, ['absent']))}"
            )
        if used := sorted({gap for gap in gaps.values() if gap}):
            print(f"           known gaps: {', '.join(used)}")

    def latency(self, name, theirs_ms, ours_ms, true_ms, their_lag_ms=25.0, our_lag_ms=5.0):
        """Each must be within its allowance of what the server was set to do. Ours covers the relay's own delay."""
        close = abs(ours_ms - true_ms) <= our_lag_ms and abs(theirs_ms - true_ms) <= their_lag_ms
        self.check(close, f"{name}: server {true_ms:.2f} ms, theirs {theirs_ms:.2f}, ours {ours_ms:.2f}")

    def finish(self):
        print(f"{self.mismatches} mismatches")
        sys.exit(1 if self.mismatches else 0)


def _matches(path, pattern):
    # Brackets are part of our paths, not character classes.
    pattern = pattern.replace("[]", "[[]]")
    return any(fnmatchcase(path, pattern + tail) for tail in ("", ".*", "[[]]*"))
