import copy
import gc
import time
import types
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch

import torch_tpu
import torchtpu
from tests.helpers import assert_same
from torchtpu.device import startup
from torchtpu.native.protocol import Selection
from torchtpu.programs import tiers


def test_both_import_names_give_one_api():
    assert torch_tpu.__all__ == torchtpu.__all__
    assert all(getattr(torch_tpu, name) is getattr(torchtpu, name) for name in torchtpu.__all__)


@pytest.mark.parametrize("module", [torch.tpu, torch.accelerator])
def test_there_is_one_device(module):
    assert module.is_available()
    assert module.device_count() == 1
    assert torch.accelerator.current_accelerator().type == "tpu"
    assert torch.tpu.current_device() == torch.accelerator.current_device_index() == 0


def test_properties_name_the_stand_in():
    properties = torch.tpu.get_device_properties("tpu:0")
    assert properties.platform == torch.tpu.platform()
    assert ("stand-in" in torch.tpu.get_device_name()) == (properties.platform != "tpu")
    assert properties.total_memory == torch.tpu.mem_get_info()[1] > 0


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(2, device="tpu:1"),
        lambda: torch.ones(2).to("tpu:1"),
        lambda: torch.ones(2, device="tpu").to("tpu:1"),
        lambda: torch.arange(2, device="tpu:1"),
        lambda: torch.Generator("tpu:1"),
        lambda: torch.tpu.set_device(1),
        lambda: torch.tpu.synchronize(1),
        lambda: torch.tpu.get_device_properties(1),
        lambda: torch.accelerator.set_device_index(1),
    ],
)
def test_a_missing_device_index_is_refused(use):
    with pytest.raises(RuntimeError, match=r"tpu:1 does not exist.*tpu:0"):
        use()


@pytest.mark.parametrize("module", [torch.tpu, torch.accelerator])
def test_streams_are_current_within_their_block_and_keep_order(module, mode):
    default, side = module.current_stream(), torch.tpu.Stream()
    x = torch.ones(4, device="tpu")
    side.wait_stream(default)
    with torch.tpu.stream(side):
        assert module.current_stream().stream_id == side.stream_id != default.stream_id
        x.mul_(3).record_stream(side)
        done = side.record_event()
    default.wait_event(done)
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    module.synchronize()
    assert side.query() and done.query()
    assert_same(x + 1, torch.full((4,), 4.0))


def test_events_measure_the_time_between_them(mode):
    start, end = torch.tpu.Event(enable_timing=True), torch.Event("tpu", enable_timing=True)
    start.record()
    time.sleep(0.02)
    result = torch.ones(4, device="tpu") + 1
    end.record()
    assert torch.tpu.stats().launches > 0
    end.synchronize()
    assert start.elapsed_time(end) >= 20
    assert result.sum() == 8


def test_events_of_our_own_class_work_together():
    start, end = (torch.tpu.Event(enable_timing=True) for _ in range(2))
    assert torch.tpu.current_stream().record_event(start) is start
    with pytest.raises((RuntimeError, ValueError), match="recorded"):
        start.elapsed_time(end)
    time.sleep(0.02)
    end.record()
    assert start.elapsed_time(end) >= 20


class SlowResult:
    """A buffer of a launch that finishes only when it is waited for."""

    def __init__(self, buffer):
        self.is_deleted, self.has_finished = buffer.is_deleted, False

    def is_ready(self):
        return self.has_finished

    def block_until_ready(self):
        self.has_finished = True


def test_completion_follows_launches_whose_results_are_dropped():
    results = []

    def choose_slow(segment):
        executable = copy.copy(tiers.choose_and_wait(segment).executable)

        def execute(arguments, launch=executable.execute):
            (buffer,) = launch(arguments).consume_with_handlers(executable.handlers)
            results.append(SlowResult(buffer))
            return types.SimpleNamespace(consume_with_handlers=lambda _: results[-1:])

        executable.execute = execute
        return Selection(executable, is_final=False)

    x, event = torch.ones(2, 2, device="tpu"), torch.tpu.Event()
    with startup.replaced_hooks(choose_executable=choose_slow):
        for _ in range(3):
            x @ x
        event.record()
        assert not torch.tpu.current_stream().query() and not event.query()
        torch.tpu.synchronize()
        assert [result.has_finished for result in results] == [True] * 3
        assert torch.tpu.current_stream().query() and event.query()


@pytest.mark.parametrize("module", [torch.tpu, torch.accelerator])
def test_memory_figures_follow_tensors(module, mode):
    gc.collect()
    before = module.memory_allocated()
    module.reset_peak_memory_stats()
    x = torch.ones(1000, device="tpu")
    assert module.memory_allocated() == before + 4000 <= module.memory_reserved()
    del x
    module.empty_cache()
    assert (module.memory_allocated(), module.max_memory_allocated()) == (before, before + 4000)


def test_stats_count_and_reset():
    (torch.ones(1237, device="tpu") * 3).cpu()
    stats = torch.tpu.stats()
    assert (stats["ops"], stats["launches"], stats["compiles"], stats["syncs"]) == (2, 2, 2, 1)
    assert stats["compile_seconds"] > 0
    torch.tpu.reset_stats()
    assert not any(torch.tpu.stats().values())


@torch.library.custom_op("tests::host_only", mutates_args=["count"], device_types="cpu")
def host_only(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count += 1
    return x * 2


def test_an_op_with_no_lowering_runs_on_the_host_unless_refused(monkeypatch):
    x, count = torch.ones(3, device="tpu"), torch.zeros(2, device="tpu")
    with pytest.raises(RuntimeError, match=r"tests::host_only.*TORCH_TPU_HOST_FALLBACK"):
        host_only(x, count[1:])
    monkeypatch.delenv("TORCH_TPU_HOST_FALLBACK")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [host_only(x, count[1:]) for _ in range(2)]
    assert ["tests::host_only" in str(warning.message) for warning in caught] == [True]
    assert torch.tpu.stats()["host_fallbacks"] == {"tests::host_only": 2}
    assert results[1].is_tpu
    assert (results[1].tolist(), count.tolist()) == ([2, 2, 2], [0, 2])


def test_the_users_own_jax_keeps_its_settings():
    assert (torch.ones(2, dtype=torch.float64, device="tpu") + 1).dtype == torch.float64
    assert jnp.arange(2).dtype == jnp.int32
    assert jax.config.jax_default_matmul_precision is None
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert (torch.ones(5, 13, device="tpu") + torch.arange(13, device="tpu")).sum() == 455


def test_the_memory_summary_has_the_figures():
    x = torch.empty(3 << 20, dtype=torch.uint8, device="tpu")
    (line,) = (line for line in torch.tpu.memory_summary().splitlines() if "Allocated" in line)
    now, peak = (float(word.replace(",", "")) * 2**20 for word in line.split()[-2:])
    assert now == pytest.approx(torch.tpu.memory_allocated(), abs=2**17)
    assert peak >= now >= x.nbytes
    with pytest.raises(torch.tpu.OutOfMemoryError):
        torch.empty(1 << 50, device="tpu")
