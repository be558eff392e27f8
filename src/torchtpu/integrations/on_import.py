"""Sets parts of PyTorch up for `tpu` when they are first imported, since that can take seconds."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each of PyTorch's modules, and ours that follows it.
_SETUPS = {
    "torch._dynamo": "torchtpu.compile.dynamo_setup",
    "torch._inductor.compile_fx": "torchtpu.compile.aot_inductor",
    "torch.distributed.tensor": "torchtpu.integrations.dtensor",
    "torch.distributed.tensor._random": "torchtpu.integrations.dtensor_random",
    "torch.distributed.tensor.experimental._context_parallel._attention": (
        "torchtpu.integrations.context_parallel"
    ),
    "torch.nested._internal.ops": "torchtpu.integrations.jagged",
    "torch.nn.parallel.distributed": "torchtpu.integrations.ddp",
    "torch.nn.attention.flex_attention": "torchtpu.compile.flex.setup",
}


def install() -> None:
    for name in _SETUPS.keys() & sys.modules.keys():
        importlib.import_module(_SETUPS[name])
    sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher(importlib.abc.MetaPathFinder):
    _is_searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in _SETUPS or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        assert spec and spec.loader
        execute = spec.loader.exec_module

        def execute_and_configure(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(_SETUPS[name])

        spec.loader.exec_module = execute_and_configure  # type: ignore[method-assign]
        return spec
