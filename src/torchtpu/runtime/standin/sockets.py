"""Joins the stand-in's clients into one job, such that none is lost with another.

XLA finds the other ranks through JAX's coordinator, which rank 0 serves. Chips need none.
"""

import contextlib
import os
import secrets
import select
import socket
import threading
from collections.abc import Collection, Iterator
from typing import Any

from torchtpu.runtime import jax_internals

Endpoint = tuple[str, int]

# With any other type, Python may apply its default timeout to the socket that it wraps.
_AS_IT_IS = socket.SOCK_STREAM | socket.SOCK_NONBLOCK


def coordinator_at(endpoint: Endpoint, rank: int) -> Any:
    """JAX aborts a process whose coordinator hangs up. So it talks to a relay that never does."""
    name = f"torchtpu-{secrets.token_hex(16)}"
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as server:
        arguments = server, socket.create_connection(endpoint)
        threading.Thread(None, _relay, "torchtpu-relay", arguments, daemon=True).start()
        return jax_internals.connect_to_coordinator(f"unix-abstract:{name}", rank)


def _relay(server: socket.socket, coordinator: socket.socket) -> None:
    client = server.accept()[0]
    jax_internals.never_destroy(client)
    coordinator.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    routes = {client.fileno(): (client, coordinator), coordinator.fileno(): (coordinator, client)}
    readable = select.poll()
    for descriptor in routes:
        readable.register(descriptor, select.POLLIN)
    with contextlib.suppress(OSError):
        while True:
            for descriptor, _ in readable.poll():
                source, target = routes[descriptor]
                if not (data := source.recv(1 << 16)):
                    return
                target.sendall(data)


def gloo_at(address: str, coordinator: Any) -> tuple[Any, list[Endpoint]]:
    """The CPU client's collectives, and where they listen, which JAX does not say."""
    before = _listening()
    return jax_internals.gloo(coordinator, address), [*_listening() - before]


def hang_up(endpoints: Collection[Endpoint]) -> None:
    """Fails each collective that is under way, given where all the ranks' Gloo listens.

    Gloo tells only a dead rank's neighbours. The others would wait, and so would all that was
    launched after, and soon the host, since XLA allows only 32 launches at a time.
    """
    for each in _own_sockets():
        with contextlib.suppress(OSError):
            if each.getpeername() in endpoints or each.getsockname() in endpoints:
                each.shutdown(socket.SHUT_RDWR)


def _listening() -> set[Endpoint]:
    option = socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    return {each.getsockname() for each in _own_sockets() if each.getsockopt(*option)}


def _own_sockets() -> Iterator[socket.socket]:
    """A copy of each of this process's IPv4 sockets."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It has been closed since.
            # Closing a copy of a file would release this process's locks on it.
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(type=_AS_IT_IS, fileno=os.dup(int(name))) as copy:
                    if copy.family == socket.AF_INET:
                        yield copy
