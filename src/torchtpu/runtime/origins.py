"""Finds the modules, the named scopes and the user's line around an op. It imports no JAX."""

import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchtpu.native.protocol import Origin
from torchtpu.runtime import locations
from torchtpu.runtime.lru import Lru

# How the keys of `named_scope` start, among a graph's annotations.
ANNOTATION = "torchtpu scope "
BACKWARD = "backward"
_MODULE_CALL = nn.Module._call_impl.__code__
# Views make autograd nodes but record no op, so they count with the op that follows them.
_MOST_VIEWS_IN_A_ROW = 16


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.in_graph: tuple[str, ...] = ()
        self.autograd_nodes = 0


_thread = _Thread()
# For each module, the name that it has for each module within it, by id.
_names = WeakIdKeyDictionary()
# By the number of the autograd node that the op made.
_forward: Lru[int, Origin] = Lru(1 << 16)


class Scope:
    """An open `record_function`."""

    def __init__(self, name: str) -> None:
        self.name, self.modules_around = name, len(_modules_and_line()[0])
        self._stack = _thread.scopes
        self._stack.append(self)

    def leave(self) -> None:
        self._stack.remove(self)


def set_in_graph(*scopes: str) -> None:
    """For a graph that runs op by op, in which no module is called."""
    _thread.in_graph = scopes


def of_op(event: int) -> Origin:
    modules, line = _modules_and_line()
    paths = [*_paths(modules)]
    for scope in reversed(_thread.scopes):
        paths.insert(min(scope.modules_around, len(modules)), scope.name)
    scopes = (*paths, *_thread.in_graph)
    if node := torch._C._current_autograd_node():
        forward = _forward.get(node._sequence_nr()) or Origin((), line, 0)
        return Origin((BACKWARD, *forward.scopes, *scopes), line or forward.line, event)
    origin, count = Origin(scopes, line, event), torch._C._autograd._get_sequence_nr()
    for number in range(max(_thread.autograd_nodes, count - _MOST_VIEWS_IN_A_ROW), count):
        _forward.put(number, origin)
    _thread.autograd_nodes = count
    return origin


def _modules_and_line() -> tuple[list[nn.Module], str]:
    """The modules that are being called, outermost first."""
    modules, line = [], ""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif not line and locations.is_users_or_a_cell(file := frame.f_code.co_filename):
            line = f"{Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return [module for module in reversed(modules) if "_orig_mod" not in module._modules], line


def _paths(modules: list[nn.Module]) -> Iterator[str]:
    """As the outermost module that holds each has them in `named_modules`, or else by class."""
    for depth, module in enumerate(modules):
        for outer in modules[:depth]:
            if name := _names_within(outer).get(id(module)):
                yield name
                break
        else:
            yield type(module).__name__


def _names_within(module: nn.Module) -> dict[int, str]:
    if module not in _names:
        named = module.named_modules()
        _names[module] = {id(inner): name.replace("._orig_mod", "") for name, inner in named}
    return _names[module]


def forget_names() -> None:
    """A model may have changed since the last profile."""
    _names.clear()


def within(outer: Origin | None, inner: Origin | None) -> Origin | None:
    """Of an op that was recorded at `inner`, and is replayed at `outer`."""
    if not (inner and outer):
        return inner or outer
    pairs = enumerate(zip(outer.scopes, inner.scopes, strict=False))
    shared = next((at for at, (a, b) in pairs if a != b), len(outer.scopes))
    return inner._replace(scopes=(*outer.scopes, *inner.scopes[shared:]))
