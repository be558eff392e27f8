"""Makes indexing through a view cost what it touches.

A step reads a whole view from its buffer, indexes that, and writes all of it back. XLA would carry
that out as it stands. So the index is applied to the buffer instead, and the rest is dead code.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from torchtpu.graph.evaluating import Equation, Values
from torchtpu.graph.excerpts import Contents, Excerpt, Excerpts
from torchtpu.graph.runs import Choice, Runs
from torchtpu.runtime import jax_internals


class _Rewrite(NamedTuple):
    """Gives `target`, which is a variable or new contents, from the root's array."""

    target: Any
    needs: Contents
    compute: Callable[[Array, Values], Array]


def applied_to(closed: Any) -> Any:
    """A closed jaxpr with the same arguments and results."""
    equations = closed.jaxpr.eqns
    if not any(map(_may_index, equations)):
        return closed
    rewrites = _Finder().rewrites_of(equations)
    if not rewrites:
        return closed

    def run(*arguments: Array) -> list[Array]:
        variables = *closed.jaxpr.constvars, *closed.jaxpr.invars
        values, done = Values(zip(variables, (*closed.consts, *arguments), strict=True)), 0
        for position, (target, needs, compute) in rewrites.items():
            values.evaluate(equations[done : (done := position + 1)])
            with jax.named_scope(str(equations[position].source_info.name_stack) or "index"):
                values[target] = compute(values[needs if needs.earlier else needs.root], values)
        values.evaluate(equations[done:])
        return [*map(values.read, closed.jaxpr.outvars)]

    return jax_internals.with_live_equations(jax.make_jaxpr(run)(*closed.in_avals))


def _may_index(equation: Equation) -> bool:
    return bool(equation.primitive.name.startswith(("gather", "scatter", "bitcast_convert_type")))


class _Finder:
    def __init__(self) -> None:
        self._excerpts = Excerpts()
        # Those that end up as a whole array. Any other write is to a copy of just its excerpt.
        self._kept: set[Contents] = set()

    def rewrites_of(self, equations: Sequence[Equation]) -> dict[int, _Rewrite]:
        found = {at: each for at, each in enumerate(map(self._rewrite, equations)) if each}

        def exists(name: Any) -> bool:
            return not (isinstance(name, Contents) and name.earlier) or name in self._kept

        return {at: each for at, each in found.items() if exists(each.target) & exists(each.needs)}

    def _rewrite(self, equation: Equation) -> _Rewrite | None:
        name = equation.primitive.name
        if view := self._excerpts.follow(equation):
            return self._note(equation, view) or self._slice(equation, view)
        if not name.startswith(("gather", "scatter", "dynamic_update_slice")):
            return None
        given = self._excerpts.of(equation.invars[0])
        if given is None or not all(var.aval.size for var in equation.invars):
            return None
        if name == "dynamic_update_slice":
            return self._update(equation, given)
        if not (given.is_partial or given.is_retyped):
            return None
        return self._gather(equation, given) if name == "gather" else self._scatter(equation, given)

    def _note(self, equation: Equation, result: Excerpt) -> _Rewrite | None:
        (var,), contents = equation.outvars, result.contents
        if not (contents.earlier and result.is_all_of_root):
            self._excerpts.note(var, result)
            return None
        each: Contents | None = contents
        while each:
            self._kept.add(each)
            each = each.earlier
        return _Rewrite(var, contents, lambda root, _: root.reshape(result.shape))

    def _slice(self, equation: Equation, result: Excerpt) -> _Rewrite | None:
        """XLA does not move a slice ahead of a change of width."""
        is_slice = equation.primitive.name.endswith("slice") and result.is_partial
        if not is_slice or result.dtype.itemsize == result.root.dtype.itemsize:
            return None
        runs = Runs(result, Choice(result.shape))
        has_rows = runs.nbytes > result.dtype.itemsize or math.prod(result.shape) == 1

        def read(root: Array, values: Values) -> Array:
            return runs.read(root, runs.addresses(None, values.read)).reshape(result.shape)

        is_better = runs.is_aligned and has_rows
        return _Rewrite(equation.outvars[0], result.contents, read) if is_better else None

    def _update(self, equation: Equation, given: Excerpt) -> _Rewrite | None:
        _, var, *corner = equation.invars
        part, new = (
            given.sliced(self._excerpts.scalars(corner), var.aval.shape),
            self._excerpts.of(var),
        )
        if new and given.contents in new.updates and new.position == part.position:
            return self._note(equation, given.with_contents(new.contents))
        if not given.is_retyped:
            return None
        runs = Runs(part, Choice(part.shape))

        def write(root: Array, values: Values) -> Array:
            return runs.write(root, runs.addresses(None, values.read), values.read(var))

        return self._write(equation, given, part, write) if runs.is_aligned else None

    def _write(self, equation: Equation, given: Excerpt, part: Excerpt, write: Any) -> _Rewrite:
        contents = Contents(given.contents.root, given.contents, part.reach)
        self._excerpts.note(equation.outvars[0], given.with_contents(contents))
        return _Rewrite(contents, given.contents, write)

    def _gather(self, equation: Equation, given: Excerpt) -> _Rewrite | None:
        numbers, (var,) = equation.params["dimension_numbers"], equation.outvars
        choice = _choice(equation, equation.params["slice_sizes"], numbers.start_index_map)
        runs = Runs(given, choice)
        if numbers.operand_batching_dims or not runs.is_aligned:
            return None
        if var.aval.size >= math.prod(given.shape):
            return None
        shape = _box_last(var.aval.shape, numbers.offset_dims)
        fill = None if choice.clamps else equation.params["fill_value"]

        def read(root: Array, values: Values) -> Array:
            addresses = runs.addresses(values.read(equation.invars[1]), values.read)
            boxes = runs.read(root, addresses, fill).reshape(shape)
            return jnp.moveaxis(boxes, _last(numbers.offset_dims), numbers.offset_dims)

        return _Rewrite(var, given.contents, read)

    def _scatter(self, equation: Equation, given: Excerpt) -> _Rewrite | None:
        numbers, (_, index, var) = equation.params["dimension_numbers"], equation.invars
        if numbers.operand_batching_dims:
            return None
        window, indexed = numbers.update_window_dims, numbers.scatter_dims_to_operand_dims
        next_size = functools.partial(next, (var.aval.shape[d] for d in window))
        dims = range(len(given.shape))
        sizes = tuple(1 if d in numbers.inserted_window_dims else next_size() for d in dims)
        runs = Runs(given, _choice(equation, sizes, indexed))
        combining = None if equation.params["update_jaxpr"] is None else equation
        may_overlap = any(sizes[d] > 1 for d in indexed)
        if not runs.is_aligned or (combining and given.is_retyped and may_overlap):
            return None

        def write(root: Array, values: Values) -> Array:
            boxes = jnp.moveaxis(values.read(var), window, _last(window))
            addresses = runs.addresses(values.read(index), values.read)
            return runs.write(root, addresses, boxes, combining)

        return self._write(equation, given, given, write)


def _choice(equation: Equation, sizes: Sequence[int], indexed: Sequence[int]) -> Choice:
    clamps = equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    return Choice((*sizes,), (*indexed,), clamps)


def _last(dims: Sequence[int]) -> list[int]:
    return [*range(-len(dims), 0)]


def _box_last(shape: Sequence[int], box: Sequence[int]) -> list[int]:
    return [size for d, size in enumerate(shape) if d not in box] + [shape[d] for d in box]
