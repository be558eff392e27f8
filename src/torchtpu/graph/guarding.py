"""Makes a program's writes depend on its checks, and on those of the programs before it.

A write that replaces a whole buffer chooses between the new and the old contents. One that changes
a part is narrowed to nothing, so that it still costs only what it writes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from torchtpu.graph.evaluating import Equation, Values
from torchtpu.graph.step import Step
from torchtpu.runtime.errors import PEER_FAILED

# From a collective's ranks and this rank's flag to whether every rank is fine.
Share = Callable[[tuple[int, ...], Array], Array]

# Where the size and the dtype stay, these keep every element, and all but the last their order.
_REARRANGES = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "optimization_barrier",
    "reshape",
    "slice",
    "squeeze",
    "transpose",
)


class Health:
    """Whether every check so far has passed, as a program is traced."""

    def __init__(self, is_fine: Array | None = None, share: Share | None = None) -> None:
        # None in a program that has neither checks nor guards.
        self.is_fine, self._share = is_fine, share

    def run(
        self, step: Step, buffers: Sequence[Array], scalars: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The step's new buffers, and whether each of its checks passed."""
        operands = [*buffers[: len(step.traced().jaxpr.invars) - len(scalars)], *scalars]
        if self.is_fine is None:
            return step(*operands)
        if step.guards and step.writes_in_kernel:
            return self._run_or_skip(step, buffers, operands), []
        if step.guards or (step.collectives and self._share):
            return self._run_guarded(step, buffers, operands)
        results, verdicts = step(*operands)
        self._include([] if step.repeats_checks else verdicts)
        return results, verdicts

    def _include(self, verdicts: Sequence[Any]) -> None:
        self.is_fine = _all(self.is_fine, verdicts)

    def _run_or_skip(
        self, step: Step, buffers: Sequence[Array], operands: Sequence[Array]
    ) -> list[Array]:
        def skip() -> list[Array]:
            kept = {output: buffers[step.overwritten_inputs[output]] for output in step.guards}
            outputs = enumerate(step.traced().jaxpr.outvars)
            return [kept[at] if at in kept else jnp.zeros_like(var.aval) for at, var in outputs]

        return [*lax.cond(self.is_fine, lambda: step(*operands)[0], skip)]

    def _run_guarded(
        self, step: Step, buffers: Sequence[Array], operands: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        jaxpr, constants = step.traced()
        values = Values(
            zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True)
        )
        partial = partial_writes(step)
        stops = {id(write) for writes in partial.values() for write in writes}
        if self._share:
            stops |= {id(e) for e in jaxpr.eqns if e.primitive.name == "collective"}
        at_start, count = self.is_fine, len(step.output_types)
        awaited = [var for var in jaxpr.outvars[count:] if not isinstance(var, Literal)]
        awaited += [var for var in jaxpr.outvars[count:] if _is_false(var)]
        for is_stop, equations in itertools.groupby(jaxpr.eqns, lambda e: id(e) in stops):
            if not is_stop:
                values.evaluate([*equations])
            for equation in equations if is_stop else ():
                self._include([values.read(var) for var in awaited if values.has(var)])
                awaited = [var for var in awaited if not values.has(var)]
                self._run_stop(equation, values)
        peers_are_fine = self.is_fine
        self._include([*map(values.read, awaited)])
        outputs = [*map(values.read, jaxpr.outvars)]
        results, verdicts = outputs[:count], outputs[count:]
        if step.collectives and self._share:
            own = (at for at, check in enumerate(step.checks) if check.message == PEER_FAILED)
            verdicts[max(own)] = peers_are_fine
        for output in (output for output in step.guards if output not in partial):
            is_due: Any = self.is_fine
            if output in step.checks_before_writes and not step.collectives:
                is_due = _all(at_start, verdicts[: step.checks_before_writes[output]])
            old = buffers[step.overwritten_inputs[output]]
            results[output] = lax.select(is_due, results[output], old)
        return results, verdicts

    def _run_stop(self, equation: Equation, values: Values) -> None:
        assert self.is_fine is not None
        given = [*map(values.read, equation.invars)]
        if self._share and equation.primitive.name == "collective":
            self.is_fine = self._share(equation.params["ranks"], self.is_fine)
            values.evaluate([equation])
            return
        parameters = equation.params
        with jax.named_scope(str(equation.source_info.name_stack) or "write"):
            if equation.primitive is lax.dynamic_update_slice_p:
                old = lax.dynamic_slice(
                    given[0], given[2:], given[1].shape, allow_negative_indices=False
                )
                given[1] = lax.select(self.is_fine, given[1], old)
            else:
                outside = lax.full_like(given[1], np.iinfo(given[1].dtype).max)
                given[1] = lax.select(self.is_fine, given[1], outside)
                parameters = parameters | {"mode": lax.GatherScatterMode.FILL_OR_DROP}
            values[equation.outvars[0]] = equation.primitive.bind(*given, **parameters)


def _all(first: Any, others: Sequence[Any]) -> Any:
    return functools.reduce(lax.bitwise_and, others, first)


def _is_false(verdict: Any) -> bool:
    return isinstance(verdict, Literal) and not verdict.val


def partial_writes(step: Step) -> dict[int, list[Equation]]:
    """For each guarded output that is its old buffer with some parts changed, those changes."""
    jaxpr = step.traced().jaxpr
    makers, found = _makers(jaxpr), {}
    buffers = jaxpr.invars[: len(jaxpr.invars) - sum(step.scalars_used)]
    for output in step.guards:
        source, equations = _lineage(jaxpr.outvars[output], makers)
        position = step.overwritten_inputs[output]
        if buffers[position : position + 1] == [source] and _transposes_cancel(equations):
            found[output] = [*filter(_is_partial_write, equations)]
    return found


def _makers(jaxpr: Any) -> dict[Any, Equation]:
    return {var: equation for equation in jaxpr.eqns for var in equation.outvars}


def _lineage(var: Any, makers: dict[Any, Equation]) -> tuple[Any, list[Equation]]:
    """The earliest array of which this one is a changed or rearranged form, and the way back."""
    equations = []
    while not isinstance(var, Literal) and (equation := makers.get(var)):
        position, name = equation.outvars.index(var), equation.primitive.name
        if name == "jit":
            inner = equation.params["jaxpr"].jaxpr
            source, within = _lineage(inner.outvars[position], _makers(inner))
            if source not in inner.invars or any(map(_is_partial_write, within)):
                break
            position = inner.invars.index(source)
            equations += within
        elif name not in _REARRANGES and not _is_partial_write(equation):
            break
        before = equation.invars[position]
        if (before.aval.size, before.aval.dtype) != (var.aval.size, var.aval.dtype):
            break
        equations.append(equation)
        var = before
    return var, equations


def _is_partial_write(equation: Equation) -> bool:
    if not equation.primitive.name.startswith("scatter"):
        return equation.primitive is lax.dynamic_update_slice_p
    has_indices = equation.invars[1].aval.shape[-1] > 0
    return has_indices and equation.params["mode"] != lax.GatherScatterMode.CLIP


def _transposes_cancel(equations: Sequence[Equation]) -> bool:
    open_ones: list[tuple[Any, Any]] = []
    for equation in equations:
        if equation.primitive is lax.reshape_p and equation.params["dimensions"]:
            return False
        if equation.primitive is lax.transpose_p:
            order = [*equation.params["permutation"]]
            if open_ones[-1:] == [(equation.outvars[0].aval.shape, order)]:
                open_ones.pop()
            else:
                open_ones.append((equation.invars[0].aval.shape, np.argsort(order).tolist()))
    return not open_ones
