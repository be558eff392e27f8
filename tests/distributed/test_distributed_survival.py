"""A job that loses a rank, or is preempted, loses no training."""

import signal

import pytest
import torch

from tests.distributed.ranks import survival
from tests.distributed.ranks.launcher import outputs_of, start_ranks
from tests.helpers import assert_same

slow = pytest.mark.slow
# Far below the timeout that these jobs have, and far above what a busy machine adds.
PATIENCE, TIMEOUT = 120, 1800


def run(size, code, folder, victim=None, **options):
    code = f"from {survival.__name__} import *\nexec(__import__('textwrap').dedent({code!r}))"
    ranks = start_ranks(size, code, folder, timeout=TIMEOUT, is_store_served=True, **options)
    outputs = outputs_of(ranks, PATIENCE)
    expected = [-signal.SIGKILL if rank == victim else 0 for rank in range(size)]
    assert [status for status, *_ in outputs] == expected, "\n".join(e for *_, e in outputs)


@pytest.mark.parametrize(
    ("size", "victim", "mode", "steps_before_reading"),
    [
        (2, 0, "fused", True),
        pytest.param(2, 1, "debug", True, marks=slow),
        pytest.param(4, 0, "strict", False, marks=slow),
        pytest.param(4, 2, "fused", False, marks=slow),
    ],
)
def test_survivors_are_told_and_save(tmp_path, size, victim, mode, steps_before_reading):
    code = f"""
        with torch.tpu.set_eager_mode({mode!r}):
            train_until_a_peer_dies(rank, size, folder, {victim}, {steps_before_reading})
    """
    run(size, code, tmp_path, victim)
    for rank in {*range(size)} - {victim}:
        saved = torch.load(tmp_path / f"{rank}.pt", map_location="cpu")
        assert_same(saved, survival.state_on_the_cpu(survival.LAST_GOOD_STEP))


@slow
def test_a_captured_step_leaves_the_survivor_its_weights(tmp_path):
    code = """
        model, optimizer = wrapped("ddp")
        x = torch.randn(4, WIDTH).to("tpu")

        @torch.tpu.capture
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(8): step()
        before = [weight.detach().cpu() for weight in model.parameters()]
        dist.barrier()
        if rank == 0: die()
        with pytest.raises(dist.DistBackendError, match="rank 0 has ended"):
            step(), torch.tpu.synchronize()
        assert_same([*model.parameters()], before)
    """
    run(2, code, tmp_path, 0)


@slow
def test_a_survivor_is_freed_although_its_other_peers_are_busy(tmp_path):
    """Rank 1 waits for rank 0, which never comes, with more launches than XLA will queue."""
    code = """
        kept, x = torch.arange(3.0).to("tpu"), torch.ones(1).to("tpu")
        dist.all_reduce(x); dist.barrier()
        if rank == 3: time.sleep(1), die()
        if rank == 1:
            with pytest.raises(dist.DistBackendError, match="rank 3 has ended"):
                for _ in range(40): dist.all_reduce(x)
                x.item()
            assert (kept + 1).tolist() == [1, 2, 3]
            (folder / "freed").touch()
        wait_for_files([folder / "freed"])
    """
    run(4, code, tmp_path, 3)


@slow
def test_each_kind_of_wait_ends_when_rank_0_dies(tmp_path):
    """The child has copies of the dead rank's sockets, as a loader's worker would."""
    code = """
        x = torch.ones(2).to("tpu")
        marked = torch.tpu.distributed.spmd_safe(dist.all_reduce)
        marked(x), dist.barrier()
        if rank == 0:
            if not os.fork():
                signal.alarm(120), os.close(1), os.close(2)
                wait_for_files([folder / "told"]), os._exit(0)
            die()
        if rank == 2:
            wait_for_files([folder / "told"]), sys.exit()
        try:
            for call in (dist.barrier, lambda: marked(x.clone()), lambda: dist.recv(x.clone(), 0)):
                with pytest.raises(dist.DistBackendError, match="ank 0"):
                    call(), torch.tpu.synchronize()
        finally:
            (folder / "told").touch()
        assert x.tolist() == [3, 3]
        dist.destroy_process_group()
    """
    run(3, code, tmp_path, 0)


@slow
@pytest.mark.parametrize("victim", [0, 2])
def test_at_exit_a_rank_waits_for_the_slow_but_not_for_the_dead(tmp_path, victim):
    code = f"""
        import psutil
        dist.all_gather_object(processes := [None] * size, os.getpid())
        dist.barrier()
        if rank == {victim}: die()
        if rank == 1:
            time.sleep(8)
            assert psutil.Process(processes[2 - {victim}]).status() != psutil.STATUS_ZOMBIE
    """
    run(3, code, tmp_path, victim)


@slow
@pytest.mark.parametrize(
    ("kind", "is_async", "before", "after"),
    [("fsdp", False, 2, 3), ("fsdp", True, 3, 2), ("ddp", True, 2, 1), ("ddp", False, 2, 3)],
)
def test_a_preempted_job_resumes_on_other_ranks(tmp_path, kind, is_async, before, after):
    (first := tmp_path / "first").mkdir(), (second := tmp_path / "second").mkdir()
    backend = "cpu:gloo,tpu:tpu_dist" if is_async else "tpu_dist"
    code = f"train_until_preempted(rank, size, folder, {kind!r}, {is_async})"
    run(before, code, first, backend=backend)
    run(after, f"resume(rank, size, folder, {kind!r})", second)
