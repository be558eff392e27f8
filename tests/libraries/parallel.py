"""Run by `torchrun`, given a folder: each way to use two ranks, against one process."""

import os
import sys
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import torchtpu  # noqa: F401
from tests.helpers import assert_same
from tests.libraries import pipelines
from tests.libraries.tiny import language_model, losses_of, sequences, trainer_for


def reloaded(model, folder, loader=AutoModelForCausalLM, **options):
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return loader.from_pretrained(folder, **options)


def assert_is_sharded(model):
    shards = [p.to_local() for p in model.parameters() if isinstance(p, DTensor)]
    assert {shard.device.type for shard in shards} == {"tpu"}


def train(model, folder, expected, **options):
    AcceleratorState._reset_state()
    trainer = trainer_for(model, folder, per_device_train_batch_size=2, **options)
    assert losses_of(trainer) == pytest.approx(expected, rel=1e-3)
    assert trainer.model.device.type == "tpu"
    return trainer.model_wrapped


def ddp(folder, losses):
    wrapped = train(language_model(), folder, losses)
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)


def fsdp2(folder, losses):
    model = reloaded(language_model(), folder, distributed_config=DistributedConfig(fsdp_size=2))
    assert isinstance(train(model, folder, losses), FSDPModule)


def accelerates_fsdp2(folder, losses):
    with mock.patch.dict(os.environ):
        wrapped = train(language_model(), folder, losses, fsdp=True, fsdp_config={"version": 2})
    assert isinstance(wrapped, FSDPModule)


def tensor_parallel(folder, kind):
    original, ids = language_model(kind), sequences(2)
    model = reloaded(original, folder, distributed_config=DistributedConfig(tp_size=2))
    assert_is_sharded(model)
    assert_same(model(ids.to("tpu")).logits, original(ids).logits, rtol=1e-3, atol=1e-4)
    tokens = model.generate(ids.to("tpu"), max_new_tokens=2)
    assert tokens.tolist() == original.generate(ids, max_new_tokens=2).tolist()


def sharded_denoiser(folder, name):
    pipeline, arguments = getattr(pipelines, name)()
    arguments["num_inference_steps"] = 2
    expected = pipelines.generate(pipeline, arguments, "cpu")
    config = diffusers.TensorParallelConfig(tp_degree=2)
    whole = pipeline.transformer
    pipeline.to("tpu").transformer = reloaded(whole, folder, type(whole), parallel_config=config)
    assert_is_sharded(pipeline.transformer)
    assert_same(pipelines.generate(pipeline, arguments, "tpu"), expected, rtol=1e-3, atol=2e-3)


def main(folder, *losses):
    jobs = {
        "ddp": (ddp, [*map(float, losses)]),
        "fsdp2": (fsdp2, [*map(float, losses)]),
        "accelerates_fsdp2": (accelerates_fsdp2, [*map(float, losses)]),
        **{kind: (tensor_parallel, kind) for kind in ("qwen3", "qwen3_moe")},
        **{name: (sharded_denoiser, name) for name in ("qwen_image", "minimax_h3")},
    }
    for name, (job, argument) in jobs.items():
        job(Path(folder, name), argument)
        Path(folder, f"{name} passed on {dist.get_rank()}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
