"""Makes bfloat16 autocast's default on `tpu`.

PyTorch starts each thread at float16, and no thread can change another's setting. So float16 reads
as bfloat16 wherever nobody has asked for it.
"""

import functools
import threading

import torch
from torch.jit._builtins import _register_builtin


class _Thread(threading.local):
    chose_float16 = False


_thread = _Thread()


def install() -> None:
    get_dtype, set_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype

    @functools.wraps(get_dtype)
    def get_autocast_dtype(device_type: str) -> torch.dtype:
        dtype = get_dtype(device_type)
        if dtype != torch.float16 or device_type != "tpu":
            return dtype
        # Autograd's threads inherit an autocast that is on, without having chosen its dtype.
        return (
            dtype if _thread.chose_float16 or torch.is_autocast_enabled("tpu") else torch.bfloat16
        )

    @functools.wraps(set_dtype)
    def set_autocast_dtype(device_type: str, dtype: torch.dtype) -> None:
        set_dtype(device_type, dtype)
        if device_type == "tpu":
            _thread.chose_float16 = dtype == torch.float16

    # Dynamo and TorchScript go on treating it as they do the original.
    get_autocast_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]
    _register_builtin(get_autocast_dtype, "aten::get_autocast_dtype")
    torch.get_autocast_dtype, torch.set_autocast_dtype = get_autocast_dtype, set_autocast_dtype
    set_dtype("tpu", torch.bfloat16)
