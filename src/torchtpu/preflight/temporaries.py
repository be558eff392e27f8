"""A rule for a program's temporary memory, where there is no compiler to ask.

XLA computes elementwise ops inside the op that reads them. So a value is taken to be stored only
if a product, a reduction or another op that cannot be merged makes it, or if it comes from such
a value and has several readers. It then counts until its last reader has run, unless it ends up
as one of the program's results.
"""

import collections
import dataclasses
import math
from typing import Any

import numpy as np
from jax.extend.core import Literal, Var

from torchtpu.graph.tpu_limits import bodies_on_tpu
from torchtpu.runtime import tiles

_CALLS = {"by_platform", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
_UNMERGED = (
    *("argm", "cholesky", "collective", "cond", "conv_", "cum", "dot_", "eig", "exchange", "fft"),
    *("gather", "lu", "pallas_call", "qr", "ragged_dot", "reduce", "scan", "scatter", "select_and"),
    *("sort", "svd", "top_k", "triangular_solve", "while"),
)


@dataclasses.dataclass(eq=False)
class _Value:
    size: int
    nbytes: int
    # The position of the op that makes it, or -1 for an argument.
    made_at: int = -1
    operands: tuple["_Value", ...] = ()
    is_unmerged: bool = False
    readers: int = 0


class _Flattened:
    """A jaxpr's values in order, with calls inlined."""

    def __init__(self) -> None:
        self.values: list[_Value] = []
        # What a loop or a branch needs while it runs, by its position.
        self.inner_bytes: list[int] = []

    def add(self, jaxpr: Any, arguments: list[_Value]) -> list[_Value]:
        known: dict[Var, _Value] = dict(zip(jaxpr.invars, arguments, strict=False))

        def value_of(atom: Any) -> _Value:
            return _Value(0, 0) if isinstance(atom, Literal) else known.get(atom, _Value(0, 0))

        for equation in jaxpr.eqns:
            results = self._results_of(equation, [*map(value_of, equation.invars)])
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(value_of, jaxpr.outvars)]

    def _results_of(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        name = equation.primitive.name
        bodies = [] if name == "pallas_call" else list(bodies_on_tpu(equation))  # Those use VMEM.
        if name in _CALLS:
            return self.add(bodies[0], operands)
        for operand in set(operands):
            operand.readers += 1
        position, is_unmerged = len(self.inner_bytes), name.startswith(_UNMERGED)
        self.inner_bytes.append(max(map(temporary_bytes, bodies), default=0))
        results = [
            _Value(*_measure(result.aval), position, tuple(operands), is_unmerged)
            for result in equation.outvars
        ]
        self.values += results
        return results


def _measure(array: Any) -> tuple[int, int]:
    if not isinstance(getattr(array, "dtype", None), np.dtype):  # A random key, or a token.
        return 0, 0
    shape = tuple(size for size in array.shape if size != 1)
    return math.prod(shape), tiles.modelled_bytes(array.dtype, shape)


def temporary_bytes(jaxpr: Any) -> int:
    program = _Flattened()
    results = program.add(jaxpr, [])
    # For each value, the stored ones that it is computed from. For each of those, its last reader.
    sources: dict[_Value, set[_Value]] = collections.defaultdict(set)
    last_read: dict[_Value, int] = {}
    for value in program.values:
        read = set().union(*(sources[operand] for operand in value.operands))
        last_read |= dict.fromkeys(read, value.made_at)
        is_shared = value.readers > 1 and any(source.size >= value.size for source in read)
        sources[value] = {value} if value.is_unmerged or is_shared else read
    for result in results:
        for source in sources[result]:
            if source.size == result.size:
                last_read.pop(source, None)
    changes = np.zeros(len(program.inner_bytes) + 1, np.int64)
    for value, position in last_read.items():
        changes[value.made_at] += value.nbytes
        changes[position + 1] -= value.nbytes
    return int((changes.cumsum()[:-1] + program.inner_bytes).max(initial=0))
