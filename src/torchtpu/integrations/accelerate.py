"""Accelerate puts one process on `tpu`, but has no backend for several."""

import functools
import gc
import importlib.util
import os
import sys
import traceback
from typing import Any

from torchtpu import device
from torchtpu.integrations.patching import around, everywhere
from torchtpu.runtime.tpu_host import visible_chips

# FSDP gathers a whole state dict, and offloads, through CPU tensors.
_BACKEND = "cpu:gloo,tpu:tpu_dist"
# In Colab it starts ranks only for GPUs. It looks for Colab only if no variable has this prefix.
_NOT_COLAB = "KAGGLE_OR_TORCH_TPU"


def distribute(state: Any) -> None:
    @around(state.PartialState, "_prepare_backend")
    def _(original: Any, self: Any, cpu: bool = False, *rest: Any, **options: Any) -> Any:
        backend, kind = original(self, cpu, *rest, **options)
        is_elsewhere = cpu or (self.device is not None and self.device.type != "tpu")
        is_rank = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if is_elsewhere or not is_rank or kind != state.DistributedType.NO:
            return backend, kind
        self.device = state.torch.device("tpu", device.current_device())
        # Accelerate takes this name for any accelerator that PyTorch's own collectives serve.
        return backend or _BACKEND, state.DistributedType.MULTI_GPU


def launch_from_notebooks(launchers: Any) -> None:
    plain = launchers.notebook_launcher

    @functools.wraps(plain)
    def launch(
        function: Any, args: Any = (), num_processes: Any = None, *rest: Any, **more: Any
    ) -> Any:
        if importlib.util.find_spec("torch_xla"):
            return plain(function, args, num_processes, *rest, **more)
        count = num_processes or len(visible_chips()) or None
        # In Kaggle and Colab, these would make it ask for PyTorch/XLA.
        hidden = {x: os.environ.pop(x) for x in ("TPU_NAME", "PJRT_DEVICE") if x in os.environ}
        if "google.colab" in sys.modules and (count or 1) > 1:
            os.environ[_NOT_COLAB] = "1"
        try:
            return plain(function, args, count, *rest, **more)
        except BaseException as error:
            # A notebook keeps these frames, and so a store whose keys the next job would read.
            traceback.clear_frames(error.__traceback__)
            gc.collect()
            raise
        finally:
            os.environ.pop(_NOT_COLAB, None)
            os.environ.update(hidden)

    everywhere(launchers, "notebook_launcher", launch)


def launch_several_ranks(launch: Any) -> None:
    @around(launch, "_validate_launch_command")
    def _(original: Any, given: Any) -> Any:
        is_count_open = given.num_processes is None
        arguments, defaults, *rest = original(given)
        if not (arguments.cpu or arguments.tpu):
            if is_count_open and defaults is None:
                arguments.num_processes = max(len(visible_chips()), arguments.num_processes)
            arguments.multi_gpu |= arguments.num_processes > 1
        return arguments, defaults, *rest
