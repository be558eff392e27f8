"""What a call reads and changes before any Python frame of its own, if it has one."""

import contextvars
import functools
import re
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchtpu.capture import host_program, natives
from torchtpu.capture.natives import Kind, kind_of
from torchtpu.capture.state import ABSENT, Identical, State, Unseen

# It is given the call's result.
Sequel = Callable[[Any], None] | None

BY_NAME = (getattr, hasattr, setattr, delattr)
_BY_NAME_METHODS = ("__getattribute__", "__setattr__", "__delattr__")
_BY_KEY_METHODS = ("get", "__getitem__", "__contains__")
_BY_IDENTITY = (isinstance, issubclass, id, callable, super)
_BY_ITEMS = (len, bool)
_SETTING = re.compile(r"_?(get|is)_\w+")
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")


def note(state: State, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequel:
    kind = type(function)
    if kind is types.FunctionType:
        return None
    if kind is types.MethodType:
        return note(state, function.__func__, [function.__self__, *args], kwargs)
    if issubclass(kind, functools.partial):
        state.use(function.keywords, is_deep=False)
        return note(state, function.func, [*function.args, *args], function.keywords | kwargs)
    if kind in natives.C_FUNCTIONS:
        return _note_c_function(state, function, args, kwargs)
    if issubclass(kind, type):
        return _note_class(state, function, args, kwargs)
    if issubclass(kind, weakref.ref):
        if id(function) in state.names:
            _ask_again(state, id(function), function, state.names[id(function)])
        return None
    if kind is natives.CACHED_FUNCTION:
        return _note_cached(state, function, args, kwargs)
    if type(call := state.attribute(kind, "__call__")) is types.FunctionType:
        return None
    if natives.is_pybind_method(function) or kind is staticmethod:
        return note(state, function.__func__, args, kwargs)
    if call is not ABSENT and kind_of(kind) is not Kind.NOWHERE:
        raise _unknown(function)
    state.use(function)
    _use_all(state, kind, args, kwargs)
    return None


def _note_c_function(
    state: State, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequel:
    name, owner = function.__name__, getattr(function, "__self__", None)
    is_free = issubclass(type(owner), types.ModuleType) or natives.is_binding(type(owner))
    if owner is not None and not is_free:
        args = [owner, *args]
    first = args[0] if args else None
    if function in _BY_IDENTITY:
        state.use_class(type(first))
    elif (function in BY_NAME or name in _BY_NAME_METHODS) and len(args) > 1:
        if isinstance(args[1], str):
            state.attribute(first, args[1])
    elif function is vars and args:
        state.attribute(first, "__dict__")
    elif function in _BY_ITEMS:
        state.use(first, is_deep=False)
    elif name in _BY_KEY_METHODS and kind_of(type(first)) is Kind.DICT and len(args) > 1:
        state.item(first, args[1])
    elif type(first) is contextvars.ContextVar:
        _ask_again(state, id(first), functools.partial(first.get, ABSENT), first.name)
        return lambda result: state.find(result, first.name) if _is_default(first, name) else None
    elif not natives.is_pure(function) or function is vars:
        state.use(first)  # Its error says more.
        raise _unknown(function)
    elif name == "set_state" and first is torch.default_generator:
        if not torch.equal(first.get_state(), args[1]):  # It hides draws that it has made.
            raise Unseen("draws random numbers on the host")
    elif name.startswith("format") and type(first) is str and _FIELD_WITH_ATTRIBUTE.search(first):
        raise Unseen("formats an attribute with str.format()")
    elif not (args or kwargs) and _SETTING.fullmatch(name):
        return lambda result: state.settings.add(function) if type(result) in (bool, str) else None
    else:
        _use_all(state, function, args, kwargs)
    return None


def _is_default(variable: Any, method: str) -> bool:
    return method == "get" and variable.get(ABSENT) is ABSENT


def _note_class(state: State, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequel:
    state.use_class(kind)
    state.use_class(type(kind))
    if kind in _BY_IDENTITY or (kind is type and len(args) == 1):
        return None
    if not natives.is_pure(kind):
        raise _unknown(kind)
    if natives.native_base(kind) is not object:
        _use_all(state, kind, args, kwargs)
    return None


def _note_cached(
    state: State, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequel:
    """On a miss its function runs, and is observed like any other."""
    hits, name = function.cache_info().hits, f"the result of {function.__name__}()"
    given = [*args, *kwargs.values()]
    is_lasting = all(isinstance(x, (*natives.PLAIN, type)) or id(x) in state.names for x in given)

    def after(result: Any) -> None:
        if function.cache_info().hits > hits:
            state.find(result, name)
            if is_lasting:
                key = id(function), *(x if isinstance(x, natives.PLAIN) else id(x) for x in given)
                _ask_again(state, key, functools.partial(function, *args, **kwargs), name)

    return after


def _ask_again(state: State, key: Any, ask: Callable[[], Any], name: str) -> None:
    state.find(state.probe(key, lambda: Identical(ask()), name).value, name)


def _use_all(state: State, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    given = [*args, *kwargs.values()]
    for value in given:
        (state.use_wholly if _shows_attributes(function) else state.use)(value)
    if state.is_in_optimizer and not _keeps_track(function):
        host_program.pin(given)


def _shows_attributes(function: Any) -> bool:
    return (
        function in (str, repr, ascii)
        or "format" in function.__name__
        or function.__name__[:2] == "__"
    )


def _keeps_track(function: Any) -> bool:
    """Whether what it works out from a tracked number is tracked too, or goes to an op."""
    if function in (float, complex, str, repr, format, sum, divmod, hash):
        return False
    is_op = isinstance(function, type) and issubclass(function, torch._ops.OperatorBase)
    return is_op or natives.package_of(function) in ("builtins", "torch", "itertools")


def _unknown(function: Any) -> Unseen:
    name = getattr(function, "__qualname__", type(function).__name__)
    if "Random" in name or "random" in str(getattr(function, "__module__", "")):
        return Unseen("draws random numbers on the host")
    return Unseen(f"calls {name}(), which may read or change what cannot be guarded")
