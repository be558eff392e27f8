"""Whether `torchrun` started this very process as one of several ranks."""

import os

# A rank's own subprocesses inherit torchrun's variables, and must not join in its name.
_OWNER = "_TORCH_TPU_RANK_PROCESS"


def is_rank_of_torchrun() -> bool:
    """The first process to ask is the rank."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    return os.environ.setdefault(_OWNER, str(os.getpid())) == str(os.getpid())
