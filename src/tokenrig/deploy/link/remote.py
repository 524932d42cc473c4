"""The control connection between two hosts."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from tokenrig.deploy.link import messages as m
from tokenrig.deploy.link.end import GRACE_S, LocalEnd
from tokenrig.errors import TokenrigError

Address = tuple[str, int]
_HELLO_TIMEOUT_S = 5


def _spelled(address: Address) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


@contextmanager
def connected(address: Address, environments: int, timeout: float) -> Iterator[m.Channel]:
    """A channel to a listening end, which may start a little later than we do."""
    where, give_up = _spelled(address), time.monotonic() + timeout
    while True:
        try:
            connection = socket.create_connection(address, max(give_up - time.monotonic(), 0.1))
            break
        except (OSError, UnicodeError) as error:
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() > give_up:
                raise TokenrigError(f"could not reach {where} ({error}): run tokenrig link --listen there") from None
            time.sleep(0.1)
    with closing(m.Channel(connection, f"the end at {where}", timeout + 2 * GRACE_S)) as channel:
        try:
            m.expect(channel.ask(m.Hello(m.VERSION, environments)), m.Done)
        except m.LinkError as error:
            raise TokenrigError(str(error)) from None
        yield channel


def serve(
    address: Address, environments: Sequence[Mapping[str, str]], timeout: float, notify: Callable[[str], None]
) -> int:
    """Be the far end of one measurement, and return its exit code."""
    try:
        family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        server = socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        raise TokenrigError(f"could not listen on {_spelled(address)} ({error}): choose another address") from None
    with server:
        notify(f"Listening. On the other host, run: tokenrig link --connect {_spelled(server.getsockname()[:2])}")
        connection, hello = _first_caller(server, timeout)
    channel = m.Channel(connection, "the connecting end", timeout)
    with closing(channel), closing(LocalEnd(environments, timeout)) as end:
        if problem := _mismatch(hello, len(environments)):
            with suppress(m.LinkError):
                channel.send(m.Failed(problem))
            raise TokenrigError(problem)
        reply: m.Message = m.Done()
        try:
            while not isinstance(request := channel.ask(reply), m.Finish):
                # This end is only ever a target: a caller cannot make it reach out to a third party.
                reply = (
                    m.Failed("the listening end starts no transfer")
                    if isinstance(request, m.Move)
                    else end.ask(request)
                )
                if isinstance(reply, m.Failed):
                    notify(f"Failed: {reply.reason}")
                    reply = m.Failed(f"at the listening end, {reply.reason}")
        except m.LinkError as error:
            notify(f"Failed: {error}")
            return 1
    notify("Done. The report is at the connecting end.")
    return request.exit_code


def _first_caller(server: socket.socket, timeout: float) -> tuple[socket.socket, m.Hello]:
    """Whatever does not greet us, such as a health check, is dropped."""
    give_up = time.monotonic() + timeout
    while (left := give_up - time.monotonic()) > 0:
        server.settimeout(left)
        with suppress(TimeoutError, ConnectionError):
            connection, _ = server.accept()
            try:
                greeting = m.Channel(connection, "a caller", min(left, _HELLO_TIMEOUT_S)).receive()
                return connection, m.expect(greeting, m.Hello)
            except m.LinkError:
                connection.close()
    raise TokenrigError(f"nobody connected in {timeout:g} s: run tokenrig link --connect, or raise --timeout")


def _mismatch(hello: m.Hello, environments: int) -> str | None:
    if hello.version != m.VERSION:
        return "the two ends speak different versions of the protocol: install the same tokenrig on both"
    if environments not in (1, hello.environments):
        return (
            f"the listening end has {environments} environments and the connecting end {hello.environments}: "
            "give --listen one --env for all, or one for each"
        )
    return None
