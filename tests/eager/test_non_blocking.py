"""Copies that do not wait for the device, and never show stale numbers."""

import concurrent.futures
import copy
import gc
import io

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.helpers import assert_same
from torchtpu.device import startup
from torchtpu.runtime import transfers

X = torch.arange(600.0).view(20, 30)


@pytest.fixture(params=["strict", "fused"])
def slow_device(request):
    """No download is ready until something waits for it. Gives those that have been waited for."""
    finished = []

    class Unfinished:
        def __init__(self, buffer):
            self.buffer = buffer

        def is_ready(self):
            return False

    def download(source):
        finished.append(source)
        return transfers.download(getattr(source, "buffer", source))

    hooks = startup.replaced_hooks(begin_download=Unfinished, download=download)
    with torch.tpu.set_eager_mode(request.param), hooks:
        yield finished


def later(tensor):
    return tensor.to("cpu", non_blocking=True)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "op": lambda x: x + 0,
    "list": lambda x: torch.cat([x]),
    "numpy": lambda x: torch.tensor(np.asarray(x)),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "view": lambda x: torch.tensor(x[:][0:20].tolist()),
    "upload": lambda x: x.to("tpu", non_blocking=True).cpu(),
    "deepcopy": copy.deepcopy,
    "torch.save": saved,
    "safetensors": lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
    "storage": lambda x: (
        torch.tensor(x.untyped_storage().tolist(), dtype=torch.uint8).view(X.dtype).view(X.shape)
    ),
    "set_": lambda x: torch.empty(0).set_(x.untyped_storage()).view(X.shape) + 0,
    "dlpack": lambda x: torch.tensor(np.from_dlpack(x)),
}


@pytest.mark.parametrize("reader", READERS)
def test_the_copy_does_not_wait_but_its_first_use_does(reader, slow_device):
    x = X.to("tpu", non_blocking=True)
    syncs, host = torch.tpu.stats().syncs, later(x.mul_(2))
    x.add_(1)
    assert host.is_pinned()
    assert (torch.tpu.stats().syncs, slow_device) == (syncs, [])
    assert torch.equal(READERS[reader](host), 2 * X)


@pytest.mark.parametrize("wait", ["device", "event", "read"])
def test_waiting_for_the_device_fills_the_memory(wait, slow_device):
    x, event = X.to("tpu") * 3, torch.tpu.Event()
    later(x)
    event.record()
    assert not event.query()
    {"device": torch.tpu.synchronize, "event": event.synchronize, "read": x.sum().item}[wait]()
    assert slow_device
    assert event.query()


def test_copies_to_one_buffer_keep_their_order(slow_device):
    x, host = X.to("tpu"), torch.zeros(3, 30, 20, dtype=torch.float64).pin_memory()
    for row in (0, 1, 0):
        host[row].copy_(x.add_(1).T, non_blocking=True)
    assert not slow_device
    host[1].copy_(torch.empty(30, 20, device="tpu"))
    assert_same(host, torch.stack([X.T + 3, X.T * 0, X.T * 0]).double())


def test_a_target_that_could_be_read_unseen_is_filled_at_once(slow_device):
    pinned, plain = torch.zeros(20, 30).pin_memory(), torch.zeros(20, 30)
    for target, array in ((pinned, pinned.numpy()), (plain, plain.numpy())):
        target.copy_(X.to("tpu") + 1, non_blocking=True)
        assert array[0, 1] == 2


def test_a_bad_index_is_raised_where_the_copy_is_used(slow_device):
    host = later(X.to("tpu")[torch.tensor([20]).to("tpu")])
    with pytest.raises(IndexError):
        host.sum()


@pytest.mark.parametrize("reader", READERS)
def test_a_copy_that_failed_is_never_readable(reader, slow_device):
    host = later(X.to("tpu")[torch.arange(1, 21).to("tpu")])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(READERS[reader], host).exception(), IndexError)
    for _ in range(2):
        with pytest.raises(IndexError):
            READERS[reader](host)


@pytest.mark.parametrize(
    "write",
    [
        lambda host: host.copy_(X),
        lambda host: host.zero_().add_(X),
        lambda host: host.copy_(X.to("tpu") + 0),
        lambda host: host.copy_(X.to("tpu") + 0, non_blocking=True),
    ],
)
def test_the_target_of_a_failed_copy_can_be_used_again(write, slow_device):
    host = later(X.to("tpu")[torch.arange(1, 21).to("tpu")])
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert torch.equal(write(host), X)


def test_a_failed_copy_into_one_row_leaves_the_others(slow_device):
    x, host = X.to("tpu"), torch.zeros(2, 30).pin_memory()
    for row, index in enumerate((1, 99)):
        host[row].copy_(x[torch.tensor([index]).to("tpu")][0], non_blocking=True)
    with pytest.raises(IndexError):
        host.sum()
    assert_same(host, torch.stack([X[1], X[1] * 0]))


def test_a_padded_view_arrives_and_its_buffer_is_freed_with_no_use_of_the_copy(mode):
    def in_use():
        return torch.tpu.memory_stats()["active_bytes.all.current"]

    gc.collect()
    torch.tpu.synchronize()
    before, x = in_use(), torch.tpu.mark_dynamic(X.to("tpu"), 0) + 1
    host = later(x[1:, ::2])
    del x
    while not torch.tpu.current_stream().query():
        pass
    assert in_use() == before
    assert_same(host, X[1:, ::2] + 1)


def test_a_loaders_workers_may_fork_while_a_copy_is_under_way(slow_device):
    host = later(X.to("tpu") + 1)
    loader = torch.utils.data.DataLoader(X, batch_size=10, num_workers=1, pin_memory=True)
    batches = [batch.to("tpu", non_blocking=True) for batch in loader]
    assert not slow_device
    assert_same(torch.cat(batches) + 1, host)
