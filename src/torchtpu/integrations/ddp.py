"""DDP refuses its own bfloat16 hooks, by name, unless PyTorch was built with NCCL or XCCL."""

import functools
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torchtpu.integrations.patching import around


@around(DistributedDataParallel, "_check_comm_hook")
def _check_under_another_name(original: Any, self: Any, hook: Any) -> None:
    if self.device_type == "tpu" and getattr(hook, "__name__", "").startswith("bf16_compress"):
        hook = functools.update_wrapper(functools.partial(hook), hook)
        hook.__name__ = "hook"
    original(self, hook)
