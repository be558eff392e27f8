"""One rank: `torchtitan.train`, and a line with the device's statistics after each step."""

import json

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchtitan import train
from torchtitan.components.optimizer import OptimizersContainer


def report(optimizer, *_):
    if not isinstance(optimizer, OptimizersContainer):  # It steps one for each part of the model.
        return
    stats = torch.tpu.stats()
    counts = {"programs": stats.compiles + stats.disk_hits, "on_host": stats.host_fallbacks}
    print(f"\nstatistics {torch.distributed.get_rank()} {json.dumps(counts)}", flush=True)


register_optimizer_step_post_hook(report)
train.main()
