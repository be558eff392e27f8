"""Ranks that lose a peer, or are told to stop, and must keep what they have learned."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks.training import WIDTH, new_model, sharded
from tests.helpers import assert_same

# The rows divide evenly among up to four ranks.
ROWS, LAST_GOOD_STEP, STEPS = 12, 2, 5


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def backward(model, step, part=0, parts=1):
    data = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(step))
    x, y = data.chunk(parts, 1)[part].to(next(model.parameters()).device)
    (loss := F.mse_loss(model(x), y)).backward()
    return loss


def take_step(model, optimizer, *place):
    optimizer.zero_grad()
    loss = backward(model, *place)
    optimizer.step()
    return loss.item()


def state_on_the_cpu(steps):
    optimizer = new_optimizer(model := new_model("cpu"))
    for step in range(steps):
        take_step(model, optimizer, step)
    return state_of(model, optimizer)


def state_of(model, optimizer):
    return [{"weight": weight.detach(), **optimizer.state[weight]} for weight in model.parameters()]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_files(paths):
    while not all(path.exists() for path in paths):
        time.sleep(0.05)


def train_until_a_peer_dies(rank, size, folder, victim, steps_before_reading):
    """No survivor exits before all have saved, so none learns of the death from another's exit."""
    model = DistributedDataParallel(new_model(), bucket_cap_mb=1e-4)
    optimizer = new_optimizer(model)
    for step in range(LAST_GOOD_STEP):
        take_step(model, optimizer, step, rank, size)
    dist.barrier()
    if rank == victim:
        die()
    with pytest.raises(dist.DistBackendError, match=f"(rank {victim}|another rank) has ended"):
        optimizer.zero_grad()
        loss = backward(model, LAST_GOOD_STEP, rank, size)
        if steps_before_reading:
            optimizer.step()
        loss.item()
    torch.save(state_of(model, optimizer), folder / f"{rank}.pt")
    assert sum(torch.ones(1, device="tpu") * n for n in range(40)).item() == 780
    torch.tpu.synchronize()
    (folder / f"{rank}.saved").touch()
    wait_for_files([folder / f"{other}.saved" for other in range(size) if other != victim])


def wrapped(kind):
    model = sharded(new_model()) if kind == "fsdp" else DistributedDataParallel(new_model())
    return model, new_optimizer(model)


def checkpoint_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def train_until_preempted(rank, size, folder, kind, is_async):
    """The last rank alone gets the signal, while it waits for a collective."""
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
    model, optimizer = wrapped(kind)
    processes = [None] * size
    dist.all_gather_object(processes, os.getpid())
    for step in range(STEPS):
        if step + 1 == LAST_GOOD_STEP and rank == 0:
            time.sleep(1)
            os.kill(processes[-1], signal.SIGTERM)
        take_step(model, optimizer, step, rank, size)
        dist.all_reduce(told := torch.tensor(len(notices), device="tpu"))
        if told.item():
            break
    state = checkpoint_of(model, optimizer, step + 1)
    if is_async:
        saving = checkpoint.async_save(state, checkpoint_id=folder.parent / "saved")
        take_step(model, optimizer, step + 1, rank, size)  # This must not reach the checkpoint.
        saving.result()
    else:
        checkpoint.save(state, checkpoint_id=folder.parent / "saved")


def resume(rank, size, folder, kind):
    model, optimizer = wrapped(kind)
    state = checkpoint_of(model, optimizer, 0)
    checkpoint.load(state, checkpoint_id=folder.parent / "saved")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert state["step"] == LAST_GOOD_STEP
    assert_state(model, optimizer, LAST_GOOD_STEP)
    for step in range(state["step"], STEPS):
        take_step(model, optimizer, step, rank, size)
    assert_state(model, optimizer, STEPS)


def assert_state(model, optimizer, steps):
    whole = [
        {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in entry.items()}
        for entry in state_of(model, optimizer)
    ]
    assert_same(whole, state_on_the_cpu(steps))
