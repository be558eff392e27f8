"""Data parallel training: torchrun --nproc-per-node 2 examples/ddp.py"""

import torch
import torch.distributed as dist
from torch import nn

import torchtpu  # noqa: F401

dist.init_process_group("tpu_dist")
rank = dist.get_rank()
torch.tpu.set_eager_mode("fused")
if rank == 0:
    print(f"{dist.get_world_size()} ranks on {torch.tpu.get_device_name()}")

model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16)).to("tpu")
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

torch.manual_seed(rank)  # Each rank has data of its own.
for step in range(31):
    x = torch.randn(64, 16, device="tpu")
    loss = nn.functional.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 10 == 0:  # The other ranks need not follow.
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
