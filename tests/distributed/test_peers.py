"""The connections that tell a rank of the others' ends."""

import socket
import time

import pytest
import torch.distributed as dist

from torchtpu.runtime.peers import Listener, Peers


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def listeners_at(server):
    return [Listener(*server.getsockname(), greeting) for greeting in ("first", "other")]


def test_a_stray_caller_is_not_taken_for_a_rank(server):
    first, second = Peers(), Peers()
    with socket.create_connection(server.getsockname()) as stray:
        stray.sendall(b"GET /")
        second.connect(1, server, listeners_at(server), 10)
        first.connect(0, server, listeners_at(server), 10)
    assert first.ended([1]) == {}
    second.tell(0, note := ["longer than one read" * 4000])
    second.say_farewell()
    deadline = time.monotonic() + 10
    while not first.ended([1]):
        assert time.monotonic() < deadline
    assert first.notes_from(1) == [note]
    assert second.ended([0]) == {}


def test_a_rank_that_never_connects_is_named(server):
    with pytest.raises(dist.DistBackendError, match=r"waiting for ranks \[1\] to connect"):
        Peers().connect(0, server, listeners_at(server), 0.05)
