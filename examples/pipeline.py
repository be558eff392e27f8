"""A stage of the model on each rank: torchrun --nproc-per-node 2 examples/pipeline.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import torchtpu  # noqa: F401

dist.init_process_group("tpu_dist")
rank, stages = dist.get_rank(), dist.get_world_size()
torch.tpu.set_eager_mode("fused")

part = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16)).to("tpu")
stage = PipelineStage(part, rank, stages, torch.device("tpu"))
schedule = Schedule1F1B(stage, n_microbatches=8, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.AdamW(part.parameters(), 1e-2)

torch.manual_seed(0)  # The first stage reads the inputs, and the last the targets.
for step in range(31):
    x, losses = torch.randn(64, 16, device="tpu"), []
    schedule.step(*([x] if stage.is_first else []), target=x.sin(), losses=losses)
    optimizer.step()
    optimizer.zero_grad()
    if stage.is_last and step % 10 == 0:
        print(f"step {step}: loss {torch.stack(losses).mean().item():.4f}")

dist.destroy_process_group()
