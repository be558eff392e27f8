"""Sharded training in mixed precision: torchrun --nproc-per-node 2 examples/fsdp2.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torchtpu  # noqa: F401

dist.init_process_group("tpu_dist")
rank = dist.get_rank()
torch.tpu.set_eager_mode("fused")

torch.manual_seed(0)  # Each rank keeps its shard of the same weights.
model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in (model[0], model[2], model):
    fully_shard(module, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

torch.manual_seed(rank)
for step in range(31):
    x = torch.randn(64, 16, device="tpu")
    loss = nn.functional.mse_loss(model(x).float(), x.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
