"""The real hub client, against a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.real import ROOT

COMMIT = "a" * 40
FILES = {
    "README.md": b"# Questions",
    "en/part-1.jsonl": b'{"prompt": "one"}',
    "en/part-2.jsonl": b'{"prompt": "two"}',
    "en/held-out.csv": b"prompt\nthree",
    "fr/test.txt": b"quatre",
}
SPLITS = [{"split": "train", "path": "en/part-*"}, {"split": "test", "path": "en/held-out.csv"}]
CARDS = {"us/carded": {"configs": [{"config_name": "english", "data_files": SPLITS}]}, "us/bare": None}
CLIENT = """
import json, sys
from support.data_files import Opened
from tokenrig.errors import TokenrigError
for data in json.loads(sys.argv[2]):
    try:
        print(*Opened(sys.argv[1], data).prompts)
    except TokenrigError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name = path.removeprefix("/api/datasets/")
        body = FILES.get(path.partition("/resolve/")[2].partition("/")[2])
        if name in CARDS:
            siblings = [{"rfilename": file} for file in FILES]
            body = json.dumps({"id": name, "sha": COMMIT, "siblings": siblings, "cardData": CARDS[name]}).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def load(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
        }

        def load(*sections, **more_env):
            command = [sys.executable, "-c", CLIENT, tmp_path, json.dumps(sections)]
            return subprocess.check_output(command, env=env | more_env, text=True).splitlines()

        yield load
        server.shutdown()


def test_files_are_chosen_by_card_path_or_pattern(load):
    *found, no_split, no_set = load(
        "hf://us/carded",
        {"hub": "us/carded", "split": "test"},
        {"hub": "us/bare", "config": "fr"},
        {"hub": "us/bare", "files": "*-2.jsonl"},
        {"hub": "us/carded", "split": "dev"},
        "hf://us/absent",
    )
    assert found == ["one two", "three", "quatre", "two"]
    assert "no split dev; it has train, test" in no_split
    assert "was not found on the hub" in no_set


def test_only_needed_files_are_fetched_and_they_serve_offline(load):
    assert load({"hub": "us/carded", "limit": 1}) == ["one"]
    cached, absent = load("hf://us/carded", "hf://us/bare", HF_HUB_OFFLINE="1")
    assert cached == "one"
    assert "is not cached" in absent
