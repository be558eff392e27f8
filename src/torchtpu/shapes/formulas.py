"""Numbers that write down what is done with them, so that the core can do it for other sizes.

Arithmetic becomes an instruction, and a comparison becomes a condition with the answer that it had.
Any other use *pins* the number, with the condition that it keeps its value. So code that knows
nothing of this still gives a right formula, and at worst one that serves fewer sizes.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torchtpu.native.protocol import Formula, Operation

_CONSTANT, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MODULO, *_CONDITIONS = (o.value for o in Operation)
_EQUAL, _UNEQUAL, _LESS, _AT_MOST, *_ = _CONDITIONS
_ARITHMETIC = {
    _ADD: operator.add,
    _SUBTRACT: operator.sub,
    _MULTIPLY: operator.mul,
    _DIVIDE: operator.floordiv,
    _MODULO: operator.mod,
}


class Notes:
    """A formula that is being written."""

    def __init__(self, integers: Iterable[int]) -> None:
        self.inputs = [Tracked(self, position, value) for position, value in enumerate(integers)]
        self._positions: dict[tuple[int, int, int], int] = {}

    def position_of(self, number: Any) -> int:
        return number.position if is_tracked(number) else self._add((_CONSTANT, int(number), 0))

    def write(self, operation: int, first: Any, second: Any) -> int:
        return self._add((operation, self.position_of(first), self.position_of(second)))

    def formula(self, results: Iterable[Any] = ()) -> Formula:
        positions = [*map(self.position_of, results)]
        return Formula([*self._positions], positions)

    def _add(self, instruction: tuple[int, int, int]) -> int:
        return self._positions.setdefault(instruction, len(self.inputs) + len(self._positions))


def _arithmetic(operation: int, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Tracked", other: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if not isinstance(other, int):
            return _ARITHMETIC[operation](pinned(a), pinned(b))
        value = _ARITHMETIC[operation](value_of(a), value_of(b))
        if not is_tracked(other):
            if other == 0 and operation in (_MULTIPLY, _DIVIDE, _MODULO):
                return 0
            is_neutral = other == (operation in (_MULTIPLY, _DIVIDE)) and operation != _MODULO
            if is_neutral and (operation in (_ADD, _MULTIPLY) or not is_reflected):
                return +self
        return Tracked(self.notes, self.notes.write(operation, a, b), value)

    return method


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    def method(self: "Tracked", other: Any) -> bool:
        other = int(other) if isinstance(other, float) and other.is_integer() else other
        if not isinstance(other, int):
            return compare(int(self) if isinstance(other, numbers.Number) else self.value, other)
        a, b = self.value, value_of(other)
        if is_tracked(other) and other.position == self.position:  # type: ignore[attr-defined]
            return compare(a, b)
        # The weakest condition under which the answer stays the same.
        answer = compare(a, b)
        below, same, above = (compare(x, 0) == answer for x in (-1, 0, 1))
        if below == above:
            self.notes.write(_EQUAL if same else _UNEQUAL, self, other)
        else:
            self.notes.write(
                _AT_MOST if same else _LESS, *((self, other) if below else (other, self))
            )
        return answer

    return method


class Tracked:
    """It passes for an `int`, but is none, or C code could read it unseen."""

    __slots__ = ("notes", "position", "value")
    __class__ = int  # type: ignore[assignment]

    def __init__(self, notes: Notes, position: int, value: int) -> None:
        self.notes, self.position, self.value = notes, position, value

    __add__, __radd__ = _arithmetic(_ADD), _arithmetic(_ADD, True)
    __sub__, __rsub__ = _arithmetic(_SUBTRACT), _arithmetic(_SUBTRACT, True)
    __mul__, __rmul__ = _arithmetic(_MULTIPLY), _arithmetic(_MULTIPLY, True)
    __floordiv__, __rfloordiv__ = _arithmetic(_DIVIDE), _arithmetic(_DIVIDE, True)
    __mod__, __rmod__ = _arithmetic(_MODULO), _arithmetic(_MODULO, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pos__(self) -> "Tracked":
        return Tracked(self.notes, self.position, self.value)

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent) if exponent >= 0 else int(self) ** exponent

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.notes.write(_EQUAL, self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def as_size(self) -> "TrackedSize":
        return TrackedSize(self.notes, self.position, self.value)


class TrackedSize(Tracked):
    """What `extents.Size` makes of a tracked number."""

    __slots__ = ()


def is_tracked(number: Any) -> bool:
    return type(number) in (Tracked, TrackedSize)


def value_of(number: Any) -> Any:
    """With no condition, so whatever is decided by it must be right for any other value too."""
    return number.value if is_tracked(number) else number


def pinned(number: Any) -> Any:
    return int(number) if is_tracked(number) else number


def require(lookup: Operation, size: Any, bound: int) -> None:
    if is_tracked(size):
        size.notes.write(lookup.value, size, bound)
