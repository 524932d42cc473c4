"""SeaweedFS on a host that has only loopback, and tokenrig's commands on the same host."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from support import netns
from support.cli import wait_until
from support.real import need

ENDPOINT = "http://127.0.0.1:8333"
KEY, SECRET = "test-key-id", "test-secret-value"
_CLOSED = "127.0.0.1:9"


@contextlib.contextmanager
def lone_host():
    netns._skip_unless_allowed()
    with netns._namespace("127.0.0.1") as host:
        host.ip("link set lo up")
        yield host


class Site:
    def __init__(self, host, folder):
        self.host, self.folder, self._weed = host, folder, None
        # Nothing of the caller's cloud settings is passed on, and no metadata service is ever looked for.
        self.env = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": ENDPOINT,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": f"http://{_CLOSED}",
            "GCE_METADATA_HOST": _CLOSED,
            "GCE_METADATA_IP": _CLOSED,
        }

    def start(self, *command, cwd=None, **env):
        return subprocess.Popen(
            [*self.host.wrapper, *map(str, command)],
            cwd=cwd or self.folder,
            env={name: value for name, value in (self.env | env).items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, code=0, **options):
        return ended(self.start(*command, **options), code)

    def python(self, source, **options):
        return self.run(sys.executable, "-c", source, **options)

    def store(self, expression):
        """Prints an expression about `s`, the bucket as the library alone sees it."""
        made = "S3Store('results', client_options={'allow_http': True})"
        return self.python(f"from obstore.store import S3Store; s = {made}; print({expression})")

    def start_s3(self):
        weed = need("seaweedfs/bin/weed", "scripts/setup-seaweedfs")
        flags = (
            "-logtostderr=true server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false "
            "-master.volumeSizeLimitMB=64 -master.peers=none -volume.max=100 -volume.minFreeSpace=0 "
            "-s3 -s3.port.iceberg=0 -s3.domainName=localhost"
        )
        (data := self.folder / "weed").mkdir(exist_ok=True)
        with (self.folder / "weed.log").open("ab") as log:
            command = [*self.host.wrapper, weed, *flags.split()]
            self._weed = subprocess.Popen(command, cwd=data, env=self.env, stdout=log, stderr=log)
        wait_until(lambda: self._can_store(weed), 90)

    def _can_store(self, weed):
        assert self._weed.poll() is None, (self.folder / "weed.log").read_text()[-2000:]
        self.run("sh", "-c", f"echo s3.bucket.create -name results | timeout 20 {weed} shell", code=None)
        made = "S3Store('results', client_options={'allow_http': True})"
        source = f"from obstore.store import S3Store; s = {made}; s.put('up', b'1' * 9999); print('stored')"
        return self.python(source, code=None).strip() == "stored"

    def stop_s3(self):
        if self._weed:
            self._weed.kill()
            self._weed.wait()


def ended(process, code):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    if code is not None:
        assert process.returncode == code, output
        assert not [word for word in ("Traceback", "panicked", KEY, SECRET) if word in output], output
    return output
