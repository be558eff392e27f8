"""How this process came to be one of several ranks."""

import os
import sys

# A rank's own subprocesses inherit torchrun's variables, and must not join in its name.
_OWNER = "_TORCH_TPU_RANK_PROCESS"


def is_rank_of_torchrun() -> bool:
    """The first process to ask is the rank."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    return os.environ.setdefault(_OWNER, str(os.getpid())) == str(os.getpid())


def check_ranks_will_cooperate() -> None:
    """Accelerate starts a group even for a device that it cannot distribute, then ignores it."""
    module = sys.modules.get("accelerate.state")
    state = module.PartialState._shared_state if module else {}
    if state.get("distributed_type") == "NO" and "num_processes" not in state:
        raise RuntimeError(
            "Accelerate does not distribute over tpu by itself, so each rank would work alone on "
            "all the data. Unset TORCH_TPU_INTEGRATIONS. Or set ACCELERATE_TORCH_DEVICE=tpu, call "
            'torch.distributed.init_process_group("cpu:gloo,tpu:tpu_dist") and '
            "accelerate.PartialState(cpu=True). Give TrainingArguments "
            'accelerator_config={"use_configured_state": True}.'
        )
