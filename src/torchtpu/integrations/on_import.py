"""Applies each bridge when its module is first imported, since an import can take seconds."""

import contextlib
import importlib
import importlib.abc
import importlib.util
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from torchtpu.runtime import environment

# For each of PyTorch's modules, the file here whose import sets it up. The device needs these.
_PYTORCH = {
    "torch._dynamo": "dynamo",
    "torch._inductor.compile_fx": "aot_inductor",
    "torch.distributed.checkpoint.filesystem": "distributed_checkpoint",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": "fsdp",
    "torch.distributed.tensor": "dtensor",
    "torch.distributed.tensor._random": "dtensor_random",
    "torch.distributed.tensor.experimental._context_parallel._attention": "context_parallel",
    "torch.multiprocessing.reductions": "multiprocessing",
    "torch.nested._internal.ops": "jagged",
    "torch.nn.attention.flex_attention": "flex_attention",
    "torch.nn.functional": "linear_loss",
    "torch.nn.parallel.data_parallel": "data_parallel",
    "torch.nn.parallel.distributed": "ddp",
    "torch.optim.optimizer": "optimizers",
    "torch.serialization": "serialization",
    "torch.storage": "storage",
    "torch.utils.dlpack": "dlpack",
}
_EACH_MODEL = r"transformers\.models\.\w+\.modeling_\w+"
# For each of another library's modules, a file here and the functions that are given the module.
_LIBRARIES: dict[str, tuple[str, ...]] = {
    "accelerate.commands.launch": ("accelerate", "launch_several_ranks"),
    "accelerate.launchers": ("accelerate", "launch_from_notebooks"),
    "accelerate.state": ("accelerate", "distribute"),
    "lightning.fabric.connector": ("lightning", "add_fabric_accelerator"),
    "lightning_fabric.connector": ("lightning", "add_fabric_accelerator"),
    "lightning.pytorch.trainer.connectors.accelerator_connector": ("lightning", "add_accelerator"),
    "pytorch_lightning.trainer.connectors.accelerator_connector": ("lightning", "add_accelerator"),
    "safetensors": ("safetensors", "load_onto_the_device"),
    "sentence_transformers.util.environment": ("sentence_transformers", "choose_the_device"),
    "torchao.quantization.quant_api": ("quantized.torchao", "allow_float8_activations"),
    "torchao.quantization.quantize_.workflows.int4.int4_tensor": (
        "quantized.torchao",
        "multiply_by_int4",
    ),
    "transformers.cache_utils": ("transformers_caches", "update_caches"),
    "transformers.generation.continuous_batching.continuous_api": (
        "transformers_batching",
        "run_our_steps",
    ),
    "transformers.generation.utils": (
        "transformers_generate",
        "read_once_for_each_token",
        "replay_decoding",
        "round_static_caches",
    ),
    "transformers.modeling_layers": ("transformers_caches", "look_up_before_compiled_layers"),
    _EACH_MODEL: ("recurrent.bridges", "loop_on_the_device"),
    "transformers.quantizers.quantizer_compressed_tensors": (
        "quantized.compressed_tensors",
        "keep_compressed",
    ),
    "transformers.quantizers.quantizer_finegrained_fp8": ("quantized.fp8", "keep_fp8_packed"),
    "transformers.quantizers.quantizer_mxfp4": ("quantized.mxfp4", "keep_mxfp4_packed"),
    "transformers.trainer": ("transformers", "save_the_generator"),
    "transformers.utils.import_utils": ("transformers", "notice_captures", "offer_flex_attention"),
}
# Its import draws from NumPy's global generator. Guarding all of JAX's import would rewind what
# other threads drew in that time.
_JAX_MODULE_THAT_DRAWS = "jax._src.clusters.k8s_cluster"


def install() -> None:
    watched = {*_PYTORCH, *(_LIBRARIES if environment.bridges_libraries() else ())}
    for name in sorted(name for name in [*sys.modules] if _key(name) in watched):
        _bridge(name)
    contexts: dict[str, Callable[[str], Any]] = dict.fromkeys(watched, _bridged)
    contexts[_JAX_MODULE_THAT_DRAWS] = _numpy_generator_kept
    sys.meta_path.insert(0, _ImportWatcher(contexts))


def _key(name: str) -> str:
    return _EACH_MODEL if re.fullmatch(_EACH_MODEL, name) else name


@contextlib.contextmanager
def _bridged(name: str) -> Iterator[None]:
    yield
    _bridge(name)


@contextlib.contextmanager
def _numpy_generator_kept(name: str) -> Iterator[None]:
    state = np.random.get_state(legacy=False)
    yield
    np.random.set_state(state)


def _bridge(name: str) -> None:
    if name in _PYTORCH:
        importlib.import_module(f"{__package__}.{_PYTORCH[name]}")
        return
    file, *functions = _LIBRARIES[_key(name)]
    for function in functions:
        try:
            getattr(importlib.import_module(f"{__package__}.{file}"), function)(sys.modules[name])
        except AttributeError as error:  # Another release must still be importable.
            warnings.warn(f"torchtpu's bridge to {name} does not fit it: {error}", stacklevel=2)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Runs each watched module within its context."""

    def __init__(self, watched: dict[str, Callable[[str], Any]]) -> None:
        self._watched, self._searching = watched, set[str]()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if _key(name) not in self._watched or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_watched(module: ModuleType) -> None:
            with self._watched[_key(name)](name):
                execute(module)

        spec.loader.exec_module = execute_watched  # type: ignore[method-assign]
        return spec
