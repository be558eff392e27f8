"""The ops that PyTorch composes in C++ of a new tensor and writes to it, for tracked sizes."""

from collections.abc import Callable
from typing import Any

import torch

from torchtpu.compile.joining import CannotJoin, Joiner, Passed, Value
from torchtpu.graph.rules import join_arguments
from torchtpu.graph.views import Geometry
from torchtpu.ops.kit.table import aten

# Each gets the blank result and the op's arguments by name, and fills it.
Composite = Callable[[Joiner, Value, dict[str, Any]], object]


def copy(joiner: Joiner, target: Value, source: Any) -> Value:
    if isinstance(source, Passed):
        return _write(joiner, aten.fill_.Tensor, target, source)
    joiner.call(aten._copy_from.default, [source, target, False])
    return target


def _write(joiner: Joiner, op: Any, target: Value, *rest: Any) -> Value:
    joiner.call(op, join_arguments(op, (target, *rest), {}))
    return target


def fill(joiner: Joiner, target: Value, value: Any) -> Value:
    return _write(joiner, aten.fill_.Scalar, target, value)


def _part(whole: Value, like: Value, given: dict[str, Any]) -> Value:
    """The slice, or the selection, that has the sizes of `like`."""
    dim, strides = given["dim"] % len(whole.view.sizes), [*whole.view.strides]
    start, size = given.get("index", given.get("start")) or 0, whole.view.sizes[dim]
    if isinstance(start, Passed):
        raise CannotJoin("a slice starts at a number that is no size")
    offset = min(max(start + size if start < 0 else start, 0), size) * strides[dim]
    strides[dim : dim + 1] = [] if "index" in given else [strides[dim] * given["step"]]
    return Value(whole.storage, Geometry(whole.view.dtype, like.view.sizes, (*strides,)), offset)


def _scatter(joiner: Joiner, result: Value, given: dict[str, Any]) -> None:
    copy(joiner, _part(copy(joiner, result, given["self"]), given["src"], given), given["src"])


def _spread_gradient(joiner: Joiner, result: Value, given: dict[str, Any]) -> None:
    gradient = given["grad_output"]
    copy(joiner, _part(fill(joiner, result, 0), gradient, given), gradient)


def _arange(joiner: Joiner, result: Value, given: dict[str, Any]) -> None:
    start, step = given.get("start", 0), given.get("step", 1)
    if not all(isinstance(number, int) for number in (start, given["end"], step)):
        raise CannotJoin("it counts in fractions")
    op, options = aten.arange.start_step, {"dtype": torch.int64}
    (counted,) = joiner.call(op, join_arguments(op, (0, given["end"] - start, step), options))
    if type(start) is not int or start:
        (counted,) = joiner.call(aten.add.Scalar, [counted, start, 1])
    copy(joiner, result, counted)


def _each(names: str, composite: Composite) -> dict[str, Composite]:
    return dict.fromkeys(names.split(), composite)


# By the name of the op.
COMPOSITES: dict[str, Composite] = {
    **_each(
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided", lambda *_: 0
    ),
    **_each("zeros zeros_like new_zeros", lambda j, result, _: fill(j, result, 0)),
    **_each("ones ones_like new_ones", lambda j, result, _: fill(j, result, 1)),
    **_each(
        "full full_like new_full", lambda j, result, given: fill(j, result, given["fill_value"])
    ),
    "scalar_tensor": lambda j, result, given: fill(j, result, given["s"]),
    **_each("rand rand_like", lambda j, result, _: _write(j, aten.uniform_.default, result)),
    **_each("randn randn_like", lambda j, result, _: _write(j, aten.normal_.default, result)),
    **_each(
        "_to_copy clone lift_fresh_copy", lambda j, result, given: copy(j, result, given["self"])
    ),
    "convert_element_type": lambda j, result, given: copy(j, result, given["a"]),
    **_each("select_scatter slice_scatter", _scatter),
    **_each("select_backward slice_backward", _spread_gradient),
    "arange": _arange,
}
