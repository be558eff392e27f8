"""A native PyTorch backend for TPUs. Importing it registers the `"tpu"` device and `torch.tpu`."""

import importlib as _importlib
import sys as _sys

import torch as _torch  # First, because it may import us through its entry point.

if _torch.__version__ < "2.13":
    raise ImportError(
        f"torchtpu needs torch 2.13 or newer, but found {_torch.__version__}. Upgrade torch."
    )

import _torchtpu_early
from torchtpu import pallas
from torchtpu.compile import export
from torchtpu.pallas import from_jax, to_jax
from torchtpu.preflight import estimate

__version__ = "0.2.0"
__all__ = ["__version__", "estimate", "export", "from_jax", "pallas", "to_jax"]

if _torchtpu_early.registers_on_import:
    from torchtpu.device.registration import register as _register
    from torchtpu.distributed import register as _register_distributed
    from torchtpu.integrations.on_import import install as _watch_imports

    _register()
    _register_distributed()
    _sys.modules["torch.tpu.pallas"] = vars(_torch)["tpu"].pallas = pallas
    for _name in ("amp", "compiler", "distributed", "nvtx", "ops", "profiler"):
        _sys.modules[f"torch.tpu.{_name}"] = getattr(vars(_torch)["tpu"], _name)
    _watch_imports()
    # JAX and Dynamo need these, which cannot be imported once the main thread has ended.
    for _name in ("thread", "process"):
        _importlib.import_module(f"concurrent.futures.{_name}")
