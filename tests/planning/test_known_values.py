"""Small integer work that the host does itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import assert_matches_cpu, assert_same, bounds, overlap


def causal_mask(ids):
    mask = (ids != 0).long()
    positions = (mask.cumsum(-1) - 1).masked_fill_(mask == 0, 1)
    mask = torch.cat([mask, mask.new_ones(2, 1)], -1)
    keys = torch.arange(mask.shape[1], device=ids.device)
    allowed = (keys[:, None] >= keys) & mask.bool()[:, None]
    allowed[:, 0, 1:] = True
    return positions, allowed, allowed[[1, 0]].sum(-1), bool(mask.all()), mask.nonzero()


@pytest.mark.parametrize("name", ["strict", "fused"])
def test_masks_and_positions_need_no_program_and_no_wait(name):
    with torch.tpu.set_eager_mode(name):
        assert_matches_cpu(causal_mask, torch.tensor([[0, 0, 5, 7], [3, 4, 5, 6]]))
    stats = torch.tpu.stats()
    assert (stats.launches, stats.syncs, stats.host_fallbacks) == (0, 0, {})
    assert stats.host_ops > 10


def test_captured_steps_that_overlap_in_threads_leave_it_on():
    overlap(lambda pause: torch.tpu.capture(lambda: pause())())
    assert_matches_cpu(lambda x: x + 1, torch.arange(3))
    assert torch.tpu.stats().host_ops == 1


def test_debug_runs_them_on_the_device():
    with torch.tpu.set_eager_mode("debug"):
        assert_matches_cpu(causal_mask, torch.tensor([[0, 0, 5, 7], [3, 4, 5, 6]]))
    assert torch.tpu.stats().host_ops == 0


def test_what_the_device_computed_is_never_downloaded_for_this():
    tokens = torch.randn(3, 5).to("tpu").argmax(-1)
    result = torch.cat([torch.arange(2, device="tpu"), tokens]) + 1
    assert (torch.tpu.stats().syncs, torch.tpu.stats().host_ops) == (0, 1)
    assert result.tolist() == [1, 2, *(tokens.cpu() + 1).tolist()]


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda x: x + 1, 4097),
        (lambda x: x[:, None] < x, 65),
        (lambda x: x.repeat(100), 65),
        (lambda x: x / 3, 5),
        (lambda x: x * 0.5, 5),
        (lambda x: x.sum(dtype=torch.float32), 5),
    ],
)
def test_large_or_inexact_work_stays_on_the_device(function, length):
    assert_matches_cpu(function, torch.arange(length))
    assert torch.tpu.stats().host_ops == 0


def test_writes_reach_views_and_spare_clones_and_earlier_ops(mode):
    def work(ids, table):
        view, clone, before = ids[1:], ids.clone(), table[ids]
        view.add_(1)
        ids[0] = 3
        return ids, view, clone, before, table[ids], ids.view(torch.int32)

    assert_matches_cpu(work, torch.arange(4), torch.randn(6, 2))


def test_an_upload_keeps_the_contents_that_it_had():
    source = torch.arange(4)
    copy = source.to("tpu")
    source.zero_(), copy.cpu().zero_()
    assert copy.tolist() == [0, 1, 2, 3]


def test_bad_calls_raise_as_on_the_device_and_change_nothing():
    ids = torch.arange(4).to("tpu")
    with pytest.raises(RuntimeError, match="same device"):
        ids + torch.arange(4)
    with pytest.raises(RuntimeError, match="single memory location"):
        ids[1:].add_(ids[:-1])
    with pytest.raises(IndexError):
        ids[ids + 1].cpu()
    assert_same(ids, torch.arange(4))


def test_a_mark_still_passes_its_bound_on():
    ids = torch.tpu.mark_dynamic(torch.ones(2, 5, dtype=torch.int64).to("tpu"), 1, max=40)
    assert bounds(ids != 0) == bounds(ids) != []


def test_threads_lose_none_of_their_writes():
    counter = torch.zeros(4096, dtype=torch.int64, device="tpu")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: [counter.add_(1) for _ in range(2000)], range(4)))
    assert counter.unique().tolist() == [8000]


@pytest.mark.parametrize("rounding_mode", ["floor", "trunc"])
def test_a_division_that_overflows_wraps(rounding_mode):
    least = torch.tensor([-(2**63)]).to("tpu")
    assert least.div(-1, rounding_mode=rounding_mode).item() == -(2**63)
