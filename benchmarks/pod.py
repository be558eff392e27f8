"""python -m benchmarks.pod: lower captured FSDP2 steps of two Llamas for 256 v6e chips.

This process poses as rank 0. No weight exists, and nothing runs.
"""

import collections
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import torchtpu  # noqa: F401
from benchmarks import figures
from torchtpu.distributed.group import Group
from torchtpu.native import core
from torchtpu.preflight.dry_run import DryRun

CHIPS, TOKENS = 256, 4096
_SHARED = {"vocab_size": 128256, "num_key_value_heads": 8, "use_cache": False}
LLAMA_8B = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    **_SHARED,
)
LLAMA_70B = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    **_SHARED,
)


def pose_as_first_of(ranks):
    def create(options, _):
        return core().make_backend(Group(options.group_id, (*range(ranks),), 0, 0))

    dist.Backend.register_backend("absent_peers", create, extended_api=True, devices=["tpu"])
    dist.init_process_group("absent_peers", store=dist.HashStore(), rank=0, world_size=ranks)


def sharded_model(config):
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.activation_checkpointing_enable()
    mesh = dist.init_device_mesh("tpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def captured_launches(config, tokens):
    """The launcher's record of the step's program, and the bytes that exist between steps."""
    torch.tpu.init()
    run, model = DryRun("v6e"), sharded_model(config)
    with run.launching():
        model.to_empty(device="tpu")
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.detach().fill_(1)
        optimizer = torch.optim.AdamW(model.parameters())

        # The mark keeps the calls before the first recording from waiting for peers.
        @torch.tpu.distributed.spmd_safe
        @torch.tpu.capture
        def step(ids):
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        for _ in range(3):
            run.ledger.launches.clear()
            step(torch.zeros(1, tokens, dtype=torch.long).to("tpu"))
        (launches,) = run.ledger.launches.values()
        return launches, run.ledger.buffer_bytes


def collectives_in(launches):
    """How many its distinct programs have of each kind, by the size of their group."""
    programs = [*launches.stages.values()] or [launches]
    text = "".join(each.target.text_of(each.function) for each in programs)
    found = re.findall(r'"stablehlo\.(\w+)".*replica_groups = .*? : tensor<1x(\d+)xi64>', text)
    return collections.Counter(found)


def figures_of(config):
    launches, held = captured_launches(config, TOKENS)
    (step,), verdict = launches.program.steps, launches.verdict
    assert not verdict.refusal, verdict.refusal
    compiled = sum(len(stage.program.steps) for stage in launches.stages.values())
    rows = {
        "Launches in a step": str(len(launches.chain.links)),
        "Distinct programs": str(len(launches.stages)),
        "Ops in a step": f"{len(step.parts):,}",
        "Ops in those programs": f"{compiled:,}",
    }
    kinds = collections.Counter(text.split()[0] for text, _ in step.collectives)
    for kind, ranks in collectives_in(launches):
        rows[f"`{kind}`s in a step, each over {ranks} ranks"] = str(kinds[kind])
    sizes = {
        "Weights and optimizer state": held,
        "Temporaries": verdict.temporary_bytes,
        "Peak": launches.peak_bytes,
        "A v6e has": launches.target.chip.hbm_bytes,
    }
    rows |= {f"{name}, GiB for each chip": f"{n / 2**30:.2f}" for name, n in sizes.items()}
    return rows, launches.target.level.value


def main():
    pose_as_first_of(CHIPS)
    (small, level), (large, _) = map(figures_of, (LLAMA_8B, LLAMA_70B))
    table = figures.table(["", "8B", "70B"], [[name, small[name], large[name]] for name in small])
    text = f"At commit {figures.commit()}, {level}.\n\n{table}"
    figures.fill(Path(__file__).parent.parent / "docs" / "distributed.md", text, "pod")


if __name__ == "__main__":
    main()
