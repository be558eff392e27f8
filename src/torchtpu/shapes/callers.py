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

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_MODULE_CALL = nn.Module._call_impl.__code__
_BUILDS_MODULES = ("__init__", "apply", "_apply", "reset_parameters")


# Unlike an id, each of these is not passed on to the next module at that address.
_identities = WeakIdKeyDictionary()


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
        # Code that Dynamo has rewritten may hold constants that have no hash.
        code = self.code and (self.code.co_filename, self.code.co_firstlineno, self.code.co_code)
        # One with no weights, such as a loss, may be made anew in each step.
        owner = next((m for m in self.modules if next(m.parameters(), None) is not None), None)
        identity = None if owner is None else _identities.setdefault(owner, object())
        return self.node, code, self.instruction, identity, *map(type, self.modules[:1])

    def is_models_own(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is a weight or a buffer, and so no input."""
        if self.is_building_module:
            return True
        owned = (t for m in self.modules[-1:] for t in (*m.parameters(), *m.buffers()))
        on_device = (t for t in owned if not is_lazy(t) and t.device.type == "tpu")
        return any(t.untyped_storage() is tensor.untyped_storage() for t in on_device)


def current() -> Caller:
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
    return Caller(None, code, instruction, tuple(modules), is_building)
