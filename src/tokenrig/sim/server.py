"""The simulator as a process: its socket, its event loop and its end."""

import asyncio
import contextlib
import errno
import gc
import os
import resource
import select
import selectors
import signal
import socket
import threading
from collections.abc import Callable

from pydantic import ValidationError

from tokenrig.errors import TokenrigError
from tokenrig.sim.connection import Connection, Request
from tokenrig.sim.routes import Routes
from tokenrig.sim.settings import SimSettings

_BACKLOG = 65_535

Handler = Callable[[Request, Connection], None]


class _PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to whole milliseconds. select() does not, so it does the waiting, on epoll's own file."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is not None and timeout > 0:
            # Linux may overshoot by 0.1% of a wait, so long waits are taken in pieces.
            select.select([self], [], [], min(timeout, 0.05))
            timeout = 0
        return super().select(timeout)


def explain(error: ValidationError) -> tuple[str, str]:
    """The first bad setting's name and what is wrong with it, leaving out its value, which may be a key."""
    first = error.errors()[0]
    return str(first["loc"][0]) if first["loc"] else "settings", first["msg"].removeprefix("Value error, ")


def serve(settings: SimSettings, host: str, port: int, exit_with_stdin: bool = False) -> None:
    serve_with(lambda: Routes(settings).handle, host, port, exit_with_stdin)


def serve_with(make_handler: Callable[[], Handler], host: str, port: int, exit_with_stdin: bool = False) -> None:
    """Print where the server listens, then serve until SIGINT or SIGTERM."""
    _raise_file_limit()
    with (
        _listen(host, port) as listener,
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_PreciseSelector())) as runner,
    ):
        runner.run(_serve(make_handler, listener, exit_with_stdin))


async def _serve(make_handler: Callable[[], Handler], listener: socket.socket, exit_with_stdin: bool) -> None:
    loop, stop, handle = asyncio.get_running_loop(), asyncio.Event(), make_handler()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if exit_with_stdin:
        threading.Thread(target=_terminate_when_stdin_closes, daemon=True).start()
    server = await loop.create_server(lambda: Connection(handle), sock=listener, backlog=_BACKLOG)
    gc.freeze()  # collections then skip the imported modules, and pause the streams for less
    host, port = listener.getsockname()[:2]
    print(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    await stop.wait()
    server.close()


def _terminate_when_stdin_closes() -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise TokenrigError(f"port {port} is already in use; choose another with --port (0 picks one)") from None
        raise TokenrigError(f"cannot listen on {host!r} port {port}: {error}; check --host and --port") from None


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses large values.
    wanted = max(soft, 10_240) if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
