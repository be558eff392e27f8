"""Writes down the host's arithmetic as it runs, so that a replay can repeat it on new values.

An optimizer works out its step size in Python, from its learning rate and its step count.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

Compiled = Callable[[], list[float] | None]


class Followed(float):
    """A float that knows the variable which holds it in a `HostProgram`."""

    program: "HostProgram"
    variable: str

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (plain(self),)

    def __hash__(self) -> int:
        pin([self])
        return float.__hash__(self)


def plain(value: Any) -> Any:
    if isinstance(value, Followed):
        return float.__float__(value)
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def pin(values: Sequence[Any]) -> None:
    """Code that keeps no track has used these, so they must come again."""
    for value in values:
        if type(value) is Followed:
            value.program.require_equal(value.variable, plain(value))
        elif type(value) in (list, tuple):
            pin(value)


def pin_unless_followed(operands: Sequence[Any]) -> None:
    """Of an operator. Only Python's own numbers and tensors leave it to a tracked one."""
    is_followed = (type(x) in (Followed, float, int, bool) or torch.is_tensor(x) for x in operands)
    if len(operands) != 2 or not all(is_followed):
        pin([x for x in operands if type(x) is Followed])


def _method(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Followed, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        return self.program.work_out(
            function, *((*others, self) if is_reflected else (self, *others))
        )

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Followed, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(Followed, f"__r{_name}__", _method(getattr(operator, _name), is_reflected=True))
for _name in ("neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Followed, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (bool, int, round, math.floor, math.ceil, math.trunc):
    setattr(Followed, f"__{_function.__name__}__", _method(_function))


class HostProgram:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._tensors: dict[int, tuple[str, torch.Tensor]] = {}
        self._is_open = True
        # Every parameter repeats the same arithmetic on an equal step count.
        self._arithmetic: dict[str, Any] = {}
        self._reads: dict[float, Followed] = {}
        self._tensors_read: set[tuple[str, int]] = set()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = function(*plain(args), **{key: plain(value) for key, value in kwargs.items()})
        return self.note(result, function, *args, **kwargs)

    def work_out(self, function: Callable[..., Any], *numbers: float) -> Any:
        key = self._text([function, *numbers]) if self._is_open else ""
        if not key or key not in self._arithmetic:
            self._arithmetic[key] = self.call(function, *numbers)
        return self._arithmetic[key]

    def note_read(self, value: float, tensor: torch.Tensor) -> Followed:
        state = self._text(tensor), 0 if tensor.is_inference() else tensor._version
        if value not in self._reads:
            self._reads[value] = self.note(value, torch.Tensor.item, tensor)
        elif state not in self._tensors_read or tensor.is_inference():
            self.require_equal(f"{state[0]}.item()", self._reads[value])
        self._tensors_read.add(state)
        return self._reads[value]

    def note(self, result: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a call that has been made. Any result but a float or a tensor must come again."""
        if not self._is_open:
            return result
        named = (f"{key}={self._text(value)}" for key, value in kwargs.items())
        call = f"{self._text(function)}({', '.join([*map(self._text, args), *named])})"
        variable = f"v{len(self._lines)}"
        self._lines.append(f"{variable} = {call}")
        if isinstance(result, float):
            result = Followed(result)
            result.program, result.variable = self, variable
        elif torch.is_tensor(result):
            self._tensors[id(result)] = variable, result
        elif isinstance(result, list | tuple) and all(map(torch.is_tensor, result)):
            self._tensors |= {id(t): (f"{variable}[{i}]", t) for i, t in enumerate(result)}
        elif result is not None:
            self.require_equal(variable, result)
        return result

    def require_equal(self, variable: str, other: Any) -> None:
        if self._is_open and variable != (text := self._text(other)):
            self._lines.append(f"if {variable} != {text}: return None")

    def compile(self, results: Sequence[Followed]) -> Compiled:
        """The function gives None where the Python would have gone another way."""
        lines = [*self._lines, f"return {self._text(list(results))}"]
        self._is_open = False
        exec("def run():\n    " + "\n    ".join(lines), self._constants)
        compiled: Compiled = self._constants.pop("run")
        return compiled

    def _text(self, value: Any) -> str:
        if isinstance(value, Followed) and value.program is self:
            return value.variable
        if id(value) in self._tensors:
            return self._tensors[id(value)][0]
        if type(value) in (list, tuple):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) in (int, float) and math.isfinite(value):
            return f"({value!r})"
        self._constants[name := f"c{id(value)}"] = value
        return name
