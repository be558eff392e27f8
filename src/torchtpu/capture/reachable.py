"""Finds the Python state that a function may use, from the names in its code.

It follows closures, the user's globals, containers, and those attributes and methods of an object
whose names appear in some code that it has reached.
"""

import collections
import dis
import functools
import random
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, np.generic)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OPAQUE_MODULES = ("torch._", "torchtpu.", "logging", "threading", "enum")
_PARTS_OF_MODULE = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
# A longer container is a dataset.
_MOST_ITEMS = 1 << 14


class Place(NamedTuple):
    """Somewhere that holds a value, and what the user would call it."""

    container: Any
    key: Any
    value: Any
    name: str

    @property
    def owner(self) -> Any:
        return self.container.cell if isinstance(self.container, _Cell) else self.container


class _Cell:
    """A variable of a closure, as a container."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, _: object) -> Any:
        return self.cell.cell_contents

    def __setitem__(self, _: object, value: Any) -> None:
        self.cell.cell_contents = value


def wrapped_tensors(value: Any) -> list[torch.Tensor]:
    """Those within a subclass such as DTensor. A plain tensor has none."""
    names = value.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(value) else ()
    return [part for name in names if torch.is_tensor(part := getattr(value, name))]


class Reachable:
    def __init__(self, roots: Iterable[Any], names: set[str], ignored: Iterable[Any]) -> None:
        """`names` gains those that are found, so a later search needs only one pass."""
        self._names, roots, ignored = names, list(roots), list(ignored)
        known = -1
        while known < len(names):
            known = len(names)
            self.places: dict[tuple[int, Any], Place] = {}
            # Each container, its length and its name.
            self.lengths: dict[int, tuple[Any, int, str]] = {}
            self.tensors: dict[torch.Tensor, str] = {}
            self.optimizers: list[Optimizer] = []
            self.schedulers: list[LRScheduler] = []
            self.generators: list[Any] = []
            self._seen = {id(value): value for value in ignored}
            self._pending = collections.deque((root, "an argument") for root in roots)
            while self._pending:
                self._visit(*self._pending.popleft())

    def _follow(self, values: Iterable[Any], name: str) -> None:
        self._pending.extend((value, name) for value in values if not isinstance(value, PLAIN))

    def _add(self, container: Any, key: Any, name: str) -> None:
        place = Place(container, key, container[key], name)
        self.places[id(place.owner), key] = place
        self._follow([place.value], name)

    def _visit(self, value: Any, name: str) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        match value:
            case torch.Tensor():
                self.tensors[value] = name
                self._follow(wrapped_tensors(value), name)
            case dict() | list() | set() | collections.deque():
                self._visit_container(value, name)
            case tuple():
                self._follow(value, name)
            case types.FunctionType():
                self._visit_function(value)
            case types.MethodType() | types.BuiltinMethodType():
                self._follow([value.__self__, getattr(value, "__func__", None)], name)
            case functools.partial():
                self._follow([value.func, value.args, value.keywords], name)
            case property() | staticmethod() | classmethod():
                self._follow([getattr(value, part, None) for part in ("fget", "__func__")], name)
            case random.Random() | np.random.Generator() | np.random.RandomState():
                self.generators.append(value)
            case torch.Generator():
                self.generators += [value] if value.device.type == "cpu" else []
            case LRScheduler():
                self.schedulers.append(value)
                self._follow([value.optimizer], name)
            case types.ModuleType():
                if _is_users(vars(value).get("__file__")):
                    self._visit_attributes(vars(value), value.__name__)
            case type():
                self._visit_class(value)
            case _:
                self._visit_object(value)

    def _visit_container(self, container: Any, name: str) -> None:
        self.lengths[id(container)] = container, len(container), name
        if len(container) <= _MOST_ITEMS and not isinstance(container, set):
            is_dict = isinstance(container, dict)
            for key in list(container) if is_dict else range(len(container)):
                self._add(container, key, f"{name}[{key!r}]" if isinstance(key, str) else name)

    def _visit_function(self, function: Any) -> None:
        code = function.__code__
        names, global_names = _names_in(code)
        self._names |= names
        self._follow([vars(function).get("__wrapped__")], code.co_name)
        if (function.__globals__.get("__name__") or "").startswith(("torch.", "torchtpu.")):
            return
        self._follow([function.__defaults__, function.__kwdefaults__], code.co_name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                self._add(_Cell(cell), None, name)
        if _is_users(code.co_filename):
            for name in [name for name in function.__globals__ if name in global_names]:
                self._add(function.__globals__, name, name)

    def _visit_class(self, kind: type) -> None:
        if kind.__module__ != "builtins" and not kind.__module__.startswith(_OPAQUE_MODULES):
            self._visit_attributes(vars(kind), kind.__name__, is_class=True)
            self._follow(kind.__bases__, kind.__name__)

    def _visit_object(self, value: Any) -> None:
        kind, attributes = type(value), getattr(value, "__dict__", None)
        is_module = isinstance(value, nn.Module)
        if not isinstance(attributes, dict):
            return
        if is_module:
            self._follow(map(attributes.get, _PARTS_OF_MODULE), kind.__name__)
        if is_module and "training" in attributes:  # A wrapper has none of its own.
            self._add(attributes, "training", f"{kind.__name__}.training")
        if kind.__module__.startswith(_OPAQUE_MODULES):
            return
        if isinstance(value, Optimizer):
            self.optimizers.append(value)
            self._names |= {"param_groups", "state"}
        self._follow([kind], kind.__name__)
        self._visit_attributes(attributes, kind.__name__, is_module=is_module)

    def _visit_attributes(
        self, attributes: Any, owner: str, is_class: bool = False, is_module: bool = False
    ) -> None:
        for name, value in list(attributes.items()):
            is_own = is_module and name.startswith("_") and name in _attributes_of_any_module()
            if is_own or not (name in self._names or name in ("__call__", "forward")):
                continue
            if is_class and not isinstance(value, (*PLAIN, torch.Tensor)):
                self._follow([value], f"{owner}.{name}")
            elif not name.startswith("__"):
                self._add(attributes, name, f"{owner}.{name}")


@functools.cache
def _attributes_of_any_module() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


def _is_users(path: str | None) -> bool:
    return path is not None and not path.startswith((*_LIBRARY_FOLDERS, "<frozen"))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All that may be attributes, and the globals."""
    codes = list(_with_nested(code))
    constants = (value for each in codes for value in each.co_consts if isinstance(value, str))
    names = frozenset(constants).union(*(each.co_names for each in codes))
    used = (each for part in codes if _is_users(code.co_filename) for each in dis.Bytecode(part))
    return names, frozenset(each.argval for each in used if each.opname.endswith("_GLOBAL"))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
