"""Follows which bytes of another array each array in a jaxpr is, through views and writes."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jax.extend.core import Literal

from torchtpu.graph.evaluating import Equation, only_reshapes
from torchtpu.native.protocol import Shape

# What a view's start is computed with.
_FOLDS: dict[str, Any] = {"add": sum, "convert_element_type": sum, "mul": math.prod}


class Start(NamedTuple):
    """A slice's start that is known only at run time. XLA clamps it to `last`."""

    var: Any
    last: int
    stride: int


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """Those of the array `root`, after the writes that have been made through excerpts of it."""

    root: Any
    earlier: "Contents | None" = None
    # The bytes that may differ from those of `earlier`.
    changed: range = range(0)


@dataclasses.dataclass(frozen=True, eq=False)
class Excerpt:
    """Strides and the offset count bytes. No two of its elements share any."""

    contents: Contents
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    starts: tuple[Start, ...] = ()
    # Earlier contents that differ from its own only within it.
    updates: frozenset[Contents] = frozenset()

    @classmethod
    def whole(cls, var: Any) -> "Excerpt":
        shape, dtype = var.aval.shape, var.aval.dtype
        return cls(Contents(var), dtype, shape, dense_strides(shape, dtype.itemsize))

    @property
    def root(self) -> Any:
        return self.contents.root.aval

    @property
    def is_partial(self) -> bool:
        return math.prod(self.shape) * self.dtype.itemsize < _nbytes(self.root)

    @property
    def is_retyped(self) -> bool:
        return bool(self.dtype != self.root.dtype)

    @property
    def is_all_of_root(self) -> bool:
        """Whether it is only a reshape."""
        dense = _moving(self.shape, dense_strides(self.shape, self.dtype.itemsize))
        is_in_order = _moving(self.shape, self.strides) == dense
        return is_in_order and not (self.is_partial or self.is_retyped)

    def with_contents(self, contents: Contents) -> "Excerpt":
        """After a write within it."""
        return dataclasses.replace(self, contents=contents, updates=self.updates | {self.contents})

    def reshaped(self, shape: Shape) -> "Excerpt | None":
        array = torch.empty_strided(self.shape, self.strides, dtype=torch.uint8, device="meta")
        try:
            return dataclasses.replace(self, shape=shape, strides=array.view(shape).stride())
        except RuntimeError:
            return None

    def transposed(self, order: Sequence[int]) -> "Excerpt":
        shape, strides = (tuple(each[d] for d in order) for each in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def retyped(self, dtype: np.dtype, shape: Shape) -> "Excerpt | None":
        """A change of width adds a last dimension, or takes it away."""
        if len(shape) < len(self.shape) and self.strides[-1] != self.dtype.itemsize:
            return None
        strides = (*self.strides, dtype.itemsize)[: len(shape)]
        return dataclasses.replace(self, dtype=dtype, shape=shape, strides=strides)

    def sliced(self, corner: Sequence[Any], shape: Shape, steps: Shape = ()) -> "Excerpt":
        """Each of `corner` is an integer, or the variable that holds one."""
        if shape == self.shape:
            return self
        offset, starts = self.offset, [*self.starts]
        for start, old, new, stride in zip(corner, self.shape, shape, self.strides, strict=True):
            if isinstance(start, int):
                offset += min(max(start, 0), old - new) * stride
            elif old > new:
                starts.append(Start(start, old - new, stride))
        strides = tuple(map(math.prod, zip(self.strides, steps or [1] * len(shape), strict=True)))
        part = Excerpt(self.contents, self.dtype, shape, strides, offset, (*starts,))
        return dataclasses.replace(part, updates=frozenset(part._changed_only_within()))

    def _changed_only_within(self) -> Iterator[Contents]:
        reach, each = self.reach, self.contents
        is_solid = len(reach) == math.prod(self.shape) * self.dtype.itemsize
        while is_solid and each.earlier and each.changed[0] in reach and each.changed[-1] in reach:
            yield (each := each.earlier)

    @property
    def reach(self) -> range:
        """From its first byte to its last, wherever it starts."""
        moves = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        moves += [start.last * start.stride for start in self.starts]
        return range(self.offset, self.offset + sum(moves) + self.dtype.itemsize)

    @property
    def position(self) -> Hashable:
        return self.offset, self.starts, self.dtype, self.shape, _moving(self.shape, self.strides)


class Excerpts:
    """It is shown a jaxpr's equations in order."""

    def __init__(self) -> None:
        self._excerpts: dict[Any, Excerpt] = {}
        # For each scalar, its value or the first variable that was computed in the same way.
        self._scalars: dict[Any, Any] = {}
        self._computed: dict[Hashable, Any] = {}

    def of(self, var: Any) -> Excerpt | None:
        dtype = getattr(var.aval, "dtype", None)
        if isinstance(var, Literal) or not isinstance(dtype, np.dtype) or not var.aval.size:
            return None
        if var not in self._excerpts:
            self._excerpts[var] = Excerpt.whole(var)
        return self._excerpts[var]

    def note(self, var: Any, excerpt: Excerpt) -> None:
        self._excerpts[var] = excerpt

    def scalars(self, atoms: Sequence[Any]) -> list[Any]:
        return [int(x.val) if isinstance(x, Literal) else self._scalars.get(x, x) for x in atoms]

    def follow(self, equation: Equation) -> Excerpt | None:
        """Its result, if that is a view of its first operand."""
        if len(equation.outvars) != 1 or not equation.invars:
            return None
        if all(map(_is_integer, (*equation.invars, *equation.outvars))):
            self._note_scalar(equation)
            return None
        given = self.of(equation.invars[0])
        return given and self._view(given, equation)

    def _view(self, given: Excerpt, equation: Equation) -> Excerpt | None:
        result, parameters = equation.outvars[0].aval, equation.params
        match equation.primitive.name:
            case "copy" | "optimization_barrier":
                return given
            case "jit" if parameters["jaxpr"].jaxpr.outvars == parameters["jaxpr"].jaxpr.invars:
                return given
            case "broadcast_in_dim" | "reshape" | "squeeze" if only_reshapes(equation):
                return given.reshaped(result.shape)
            case "transpose":
                return given.transposed(parameters["permutation"])
            case "bitcast_convert_type" if _nbytes(result) == _nbytes(equation.invars[0].aval):
                return given.retyped(result.dtype, result.shape)
            case "slice" if result.size:
                corner = [*map(int, parameters["start_indices"])]
                return given.sliced(corner, result.shape, parameters["strides"] or ())
            case "dynamic_slice" if result.size:
                return given.sliced(self.scalars(equation.invars[1:]), result.shape)
        return None

    def _note_scalar(self, equation: Equation) -> None:
        (result,), name = equation.outvars, equation.primitive.name
        operands = self.scalars(equation.invars)
        if (fold := _FOLDS.get(name)) is None:
            return
        if all(isinstance(each, int) for each in operands):
            self._scalars[result] = int(np.uint64(fold(operands) % 2**64).astype(result.aval.dtype))
        else:
            key = name, result.aval.dtype, *operands
            self._scalars[result] = self._computed.setdefault(key, result)


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[d + 1 :]) for d in range(len(shape)))


def _moving(shape: Shape, strides: Shape) -> Shape:
    return tuple(stride for size, stride in zip(shape, strides, strict=True) if size > 1)


def _nbytes(array: Any) -> int:
    return int(array.size * array.dtype.itemsize)


def _is_integer(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype in (np.int32, np.int64) and not atom.aval.shape
