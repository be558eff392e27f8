"""A checkpoint's files are truncated before its tensors are read, which may raise a late error."""

from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import _FileSystemWriter
from torch.utils._pytree import tree_leaves

from torchtpu.integrations.patching import around
from torchtpu.native import core


@around(_FileSystemWriter, "write_data")
def _check_tensors_first(original: Any, self: Any, plan: Any, planner: Any) -> Any:
    values = tree_leaves(getattr(planner, "state_dict", {}))
    shards = (getattr(value, "_local_tensor", value) for value in values)
    plain = (x for x in shards if type(x) in (torch.Tensor, torch.nn.Parameter))
    if tensors := [x for x in plain if x.device.type == "tpu"]:
        core().synchronize()
    for tensor in tensors:
        core().raise_if_unreadable(tensor.untyped_storage())
    return original(self, plan, planner)
