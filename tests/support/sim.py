"""A simulator in a process of its own."""

import contextlib
import tempfile
from pathlib import Path

from tokenrig.deploy.supervisor import deployed
from tokenrig.plan.deployment import Deployment


@contextlib.contextmanager
def simulator(settings):
    """Yields its URL."""
    deployment = Deployment(engine="sim", options=settings.model_dump(mode="json", exclude_unset=True))
    with tempfile.TemporaryDirectory() as folder, deployed(deployment, Path(folder), print) as running:
        yield running.url
