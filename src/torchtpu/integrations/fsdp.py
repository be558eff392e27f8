"""FSDP sets its shards' gradients itself, so a failed backward pass does not know to drop them."""

import weakref
from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from torchtpu.integrations.patching import around
from torchtpu.native import core


@around(FSDPParamGroup, "post_backward")
def _drop_new_gradients_on_failure(original: Any, group: Any, *args: Any) -> None:
    shards = (each.sharded_param for each in group.fsdp_params)
    had_none = [weakref.ref(shard) for shard in shards if shard.grad is None]
    original(group, *args)

    def drop(_: int) -> None:
        for reference in had_none:
            if (shard := reference()) is not None:
                shard.grad = None

    if group.device.type == "tpu" and not core().is_capturing():
        core().undo_on_failure(drop)
