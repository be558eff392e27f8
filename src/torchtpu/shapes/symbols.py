"""The symbolic sizes of a compiled graph, and their values and bounds in one call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from sympy import Expr
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torchtpu.shapes.buckets import bucket, in_whole_tiles
from torchtpu.shapes.formulas import is_tracked, value_of


class UnknownSymbol(Exception):
    """A number depends on something other than the sizes of the graph's inputs."""


def is_symbolic(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and not number.node.expr.is_number


class Symbols:
    """`traced` are the inputs as Dynamo saw them. `given` has each one's sizes, or its number.

    `padded` has each input's bounds by dimension.
    """

    def __init__(
        self, traced: Sequence[Any], given: Sequence[Any], padded: Sequence[dict[int, int]]
    ) -> None:
        self._values: dict[Expr, Any] = {}
        self._bounds: dict[Expr, int] = {}
        self._batches: set[Expr] = set()
        self._evaluate = functools.cache(lambda expression: _evaluate(expression, self._values))
        for example, actual, bounds in zip(traced, given, padded, strict=True):
            is_tensor = isinstance(example, torch.Tensor)
            pairs = zip(example.shape, actual, strict=True) if is_tensor else [(example, actual)]
            for dim, (size, value) in enumerate(pairs):
                if is_symbolic(size) and (symbol := size.node.expr).is_Symbol:
                    self._values.setdefault(symbol, value)
                    self._batches.update(
                        [symbol] if is_tensor and dim == 0 < example.dim() - 1 else []
                    )
                    if bounds.get(dim):
                        self._bounds.setdefault(symbol, bounds[dim])

    def value(self, number: Any) -> Any:
        return self._evaluate(number.node.expr) if isinstance(number, torch.SymInt) else number

    def bound(self, size: Any) -> int:
        """A symbol has the bound of an input that is padded along it, or else its bucket.

        An expression's bound changes when its symbols' do. None is above Dynamo's.
        """
        value = self.value(size)
        if not is_symbolic(size) or value < 2:
            return 0
        expression = size.node.expr
        for symbol in expression.free_symbols - self._bounds.keys():
            most = size.node.shape_env.bound_sympy(symbol).upper
            self._bounds[symbol] = int(
                min(bucket(self._values[symbol], symbol in self._batches), most)
            )
        bound = _evaluate(expression, self._bounds)
        if expression.is_Symbol:
            return int(bound)
        return in_whole_tiles(bound) if bound >= value else bucket(value)

    def known_bound(self, size: Any) -> int:
        """0 for a size that depends on values."""
        is_known = is_symbolic(size) and size.node.expr.free_symbols <= self._values.keys()
        return self.bound(size) if is_known else 0

    def canonical(self, number: Any) -> Any:
        """A symbol's own number, if this has its value. Equal layers then have equal numbers."""
        same = (each for each in self._values.values() if value_of(each) == value_of(number))
        found = next(same, number)
        return +found if is_tracked(number) and is_tracked(found) and found == number else number


def _evaluate(expression: Expr, values: dict[Expr, Any]) -> Any:
    if not expression.free_symbols <= values.keys():
        raise UnknownSymbol(str(expression))
    return sympy_interp(PythonReferenceAnalysis, values, expression)
