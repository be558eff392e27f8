"""What we know of code and objects that are written in C, into which an observer cannot see."""

import collections
import contextvars
import enum
import functools
import re
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, np.generic)
C_FUNCTIONS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)
CACHED_FUNCTION = type(functools.cache(len))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Kind(enum.Enum):
    """Where an object keeps its state, besides in attributes."""

    NOWHERE = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    # In items that it cannot change.
    TUPLE = enum.auto()
    # In items that can be listed, such as a set's.
    ITERABLE = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    GENERATOR = enum.auto()
    # In its attributes, which C code reads too.
    NAMESPACE = enum.auto()
    FUNCTION = enum.auto()
    HIDDEN = enum.auto()


_KINDS: dict[Any, Kind] = {
    dict: Kind.DICT,
    list: Kind.LIST,
    (tuple, frozenset): Kind.TUPLE,
    (set, collections.deque, bytearray, type({}.keys()), type({}.values())): Kind.ITERABLE,
    (type({}.items()), types.MappingProxyType): Kind.ITERABLE,
    np.ndarray: Kind.ARRAY,
    torch.Tensor: Kind.TENSOR,
    torch.Generator: Kind.GENERATOR,
    types.SimpleNamespace: Kind.NAMESPACE,
    (*C_FUNCTIONS, functools.partial): Kind.FUNCTION,
    (*PLAIN, type, range, slice, type(...), type(NotImplemented), BaseException): Kind.NOWHERE,
    (types.FunctionType, types.MethodType, types.ModuleType, types.CodeType): Kind.NOWHERE,
    (property, staticmethod, classmethod, super, CACHED_FUNCTION, re.Pattern): Kind.NOWHERE,
    (types.GetSetDescriptorType, types.MemberDescriptorType, types.CellType): Kind.NOWHERE,
    (types.GenericAlias, types.UnionType, np.dtype, np.ufunc, type(np.sum)): Kind.NOWHERE,
    (weakref.ref, contextvars.ContextVar, threading.local): Kind.NOWHERE,
    (type(threading.Lock()), type(threading.RLock())): Kind.NOWHERE,
}
# PyTorch's objects and functions act through ops, which a capture sees. These do not.
_HIDDEN_IN_PYTORCH = re.compile(r"Script\w*|\w*Store|\w*Storage\w*|\w*File\w*")
_PURE_MODULES = (
    *("builtins", "types", "math", "cmath", "itertools", "functools", "collections", "operator"),
    *("abc", "weakref", "re", "sre", "bisect", "heapq", "contextvars", "warnings", "typing"),
    *("torch", "pybind11_builtins", "numpy"),
)
_PURE_FUNCTIONS = frozenset(
    (
        *("sys.exc_info", "sys.exception", "sys.intern", "sys.getrecursionlimit"),
        *("thread.get_ident", "thread.acquire", "thread.release", "thread.allocate_lock"),
        *("thread.RLock", "thread.__enter__", "thread.__exit__", "posix.fspath"),
    )
)
_IMPURE_FUNCTIONS = frozenset(
    (
        *("print", "input", "breakpoint", "globals", "locals", "dir", "attrgetter", "methodcaller"),
        *("manual_seed", "seed", "from_file", "fromfile", "tofile", "memmap", "datetime64"),
        *("cache_clear", "copy_context", "initial_seed"),
        *("_accelerator_getDeviceStats", "_accelerator_getMemoryInfo"),
    )
)


def _kind_of(kind: type) -> Kind:
    for bases, found in _KINDS.items():
        if issubclass(kind, bases):
            return found
    native = native_base(kind)
    is_known = native is object or _package(native.__module__) in ("torch", "typing")
    is_known = is_known or is_binding(kind)
    return Kind.NOWHERE if is_known and not _is_hidden_in_pytorch(native) else Kind.HIDDEN


kind_of: Callable[[Any], Kind] = functools.lru_cache(maxsize=4096)(_kind_of)


def is_pybind_method(member: Any) -> bool:
    return type(member).__name__ == "instancemethod"


def is_binding(kind: type) -> bool:
    """What pybind11 binds each of its functions to."""
    return kind.__name__.startswith(("pybind11_detail_function_record", "PyCapsule"))


def native_base(kind: type) -> type:
    """The first of its classes that is written in C."""
    return next(filter(_is_native, kind.__mro__))


def _is_native(kind: type) -> bool:
    def is_its_own(member: Any) -> bool:
        is_method = type(member) in C_FUNCTIONS and getattr(member, "__objclass__", None) is kind
        return is_method or is_pybind_method(member)

    return not can_change(kind) or any(map(is_its_own, vars(kind).values()))


def can_change(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_hidden_in_pytorch(kind: type) -> bool:
    return bool(_HIDDEN_IN_PYTORCH.fullmatch(kind.__name__))


def _package(module: str | None) -> str:
    return "" if module is None or "random" in module else module.lstrip("_").partition(".")[0]


def package_of(function: Any) -> str:
    """Of a function or a class that is written in C."""
    if isinstance(function, np.ufunc):
        return "numpy"
    if isinstance(function, type):
        return _package(native_base(function).__module__)
    if module := getattr(function, "__module__", None):
        return _package(module)
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    return _package(native_base(owner if isinstance(owner, type) else type(owner)).__module__)


def is_pure(function: Any) -> bool:
    """Whether all that it reads and changes is what it is given, or PyTorch's own settings."""
    package = package_of(function)
    name = (native_base(function) if isinstance(function, type) else function).__name__
    if package in _PURE_MODULES:
        return name not in _IMPURE_FUNCTIONS
    return f"{package}.{name}" in _PURE_FUNCTIONS
