"""`nn.DataParallel` would move any module to the accelerator, and scatter through CUDA's code.

A process has one chip, so the module runs where it is.
"""

import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torchtpu.integrations.patching import around

_module: Any = sys.modules["torch.nn.parallel.data_parallel"]


@around(_module, "_get_available_device_type")
def _unless_ours(original: Any) -> str | None:
    return None if (name := original()) == "tpu" else name


@around(_module.DataParallel, "forward")
def _with_inputs_on_the_device(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not self.device_ids and any(p.device.type == "tpu" for p in self.module.parameters()):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("tpu"), (args, kwargs))
    return original(self, *args, **kwargs)
