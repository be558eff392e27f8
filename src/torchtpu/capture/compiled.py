"""A compiled function's Python does not run, but Dynamo's guards name all that it has read."""

import ast
import contextlib
import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from torchtpu.capture import calls
from torchtpu.capture.state import State, Unseen

# A local, a global or a module. The other guards are on this thread's settings.
_STARTS_FROM_A_NAME = re.compile(r"\b[LG]\[|__import__\(")
_HAS_NO_ATTRIBUTE = re.compile(r"not hasattr\(.*?, '([^']*)'\)(?: +#|$)")


def guards_of(code: types.CodeType) -> Any:
    """None unless Dynamo has made this code."""
    dynamo = sys.modules.get("torch._dynamo")
    if not dynamo or (original := dynamo.utils.orig_code_map.get(code)) is None:
        return None
    for entry in dynamo.eval_frame._debug_get_cache_entry_list(original):
        if entry.code is code:
            return entry.guard_manager.root
    raise Unseen(f"runs {code.co_name}, whose compiled form has no guards")


def repeat_reads(state: State, guards: Any, frame: types.FrameType) -> None:
    helpers = sys.modules["torch._dynamo.guards"]._get_closure_vars()
    names = frame.f_builtins | helpers | {"L": dict(frame.f_locals), "G": frame.f_globals}
    state.find(frame.f_globals, "a global")
    for source in dict.fromkeys(_sources(guards)):
        with contextlib.suppress(AttributeError, LookupError):  # It is guarded to be absent.
            value = _read(state, _parsed(source), names)
            is_globals = isinstance(value, dict) and "__name__" in value
            # What it has read through `getattr` and the like has guards of its own.
            if not (is_globals or any(value is function for function in calls.BY_NAME)):
                state.use(value, is_deep=False)


def _sources(manager: Any) -> Iterator[str]:
    children = [*manager.get_child_managers()]
    if hasattr(manager, "get_key_value_managers"):
        pairs = manager.get_key_value_managers().values()
        children += [each for pair in pairs for each in pair if each is not None]
    for child in children:
        if _STARTS_FROM_A_NAME.search(source := child.get_source()):
            yield source
            yield from _absent_attributes(child, source)
        yield from _sources(child)


def _absent_attributes(manager: Any, source: str) -> Iterator[str]:
    """Where each would be found if it were added."""
    for guard in manager.get_leaf_guards():
        for code in guard.verbose_code_parts():
            if absent := _HAS_NO_ATTRIBUTE.match(code):
                yield f"getattr({source}, {absent[1]!r})"
                for members in ("_parameters", "_buffers", "_modules"):
                    yield f"{source}.{members}[{absent[1]!r}]"


@functools.lru_cache(maxsize=1 << 15)
def _parsed(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _read(state: State, node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return names[name]
        case ast.Attribute(owner, name):
            state.attribute(value := _read(state, owner, names), name)
            return getattr(value, name)
        case ast.Subscript(container, index):
            value, key = _read(state, container, names), _read(state, index, names)
            state.item(value, key)
            return value[key]
        case ast.Call(callee, given, []):
            function, *args = (_read(state, each, names) for each in (callee, *given))
            calls.note(state, function, args, {})
            if isinstance(function, types.FunctionType):  # One of Dynamo's, which reads an item.
                for value in args:
                    state.use(value, is_deep=False)
            return function(*args)
    return ast.literal_eval(node)
