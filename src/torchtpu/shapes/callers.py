"""Where in the user's program the current op is called."""

import sys
from collections.abc import Hashable
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from torchtpu.runtime.digest import digest

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_MODULE_CALL = nn.Module._call_impl.__code__
_BUILDS_MODULES = ("__init__", "apply", "_apply", "reset_parameters")


class _Identity:
    """Unlike an id, it is not passed on to the next module at that address."""

    def __init__(self, module: nn.Module) -> None:
        weights = [tuple(weight.shape) for weight in module.parameters() if not is_lazy(weight)]
        self.name = digest(type(module).__qualname__, weights)


_identities = WeakIdKeyDictionary()
_latest_model: Hashable = None


def _identity(module: nn.Module) -> _Identity:
    return _identities.get(module) or _identities.setdefault(module, _Identity(module))


class Caller(NamedTuple):
    # The autograd node, if the op is part of a backward pass. The rest is then empty.
    node: str | None = None
    # The innermost frame outside PyTorch and torchtpu, within the innermost module.
    code: CodeType | None = None
    instruction: int = 0
    # The modules that are being called, innermost first.
    modules: tuple[nn.Module, ...] = ()
    is_building_module: bool = False

    @property
    def key(self) -> Hashable:
        """Tells callers apart within this process."""
        # Code that Dynamo has rewritten may hold constants that have no hash.
        code = self.code and (self.code.co_filename, self.code.co_firstlineno, self.code.co_code)
        return self.node, code, self.instruction, *map(_identity, self.modules[:1])

    @property
    def name(self) -> Hashable:
        """The same in a later process, and different in another model."""
        if self.node:
            return self.node, _latest_model
        line = self.code and (Path(self.code.co_filename).name, self.code.co_qualname)
        return line, self.instruction, *(_identity(module).name for module in self.modules)

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is one of the modules' weights or buffers, or a view of one."""
        owned = (t for m in self.modules[-1:] for t in (*m.parameters(), *m.buffers()))
        on_device = (t for t in owned if not is_lazy(t) and t.device.type == "tpu")
        return any(t.untyped_storage() is tensor.untyped_storage() for t in on_device)


def current() -> Caller:
    global _latest_model
    if node := torch._C._current_autograd_node():
        return Caller(node=node.name())
    code, instruction, modules, is_building = None, 0, list[nn.Module](), False
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif not (code or modules or frame.f_code.co_filename.startswith(_LIBRARIES)):
            code, instruction = frame.f_code, frame.f_lasti
        if frame.f_code.co_name in _BUILDS_MODULES and frame.f_code.co_varnames[:1] == ("self",):
            is_building |= isinstance(frame.f_locals.get("self"), nn.Module)
        frame = frame.f_back
    if modules:
        _latest_model = _identity(modules[-1]).name
    return Caller(None, code, instruction, tuple(modules), is_building)
