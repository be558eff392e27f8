"""Max and average pooling over fixed windows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.extents import Dim
from torchtpu.ops.kit.numerics import along, cast, lowest, per_axis, widen
from torchtpu.ops.kit.padding import Form, labels_of_windows, lowest_of, padding_rule
from torchtpu.ops.kit.table import aten, lowering

Ints = Sequence[int]

# A small window is a few shifted slices, which fuse. A large one would compile too slowly so.
_MOST_TAPS = 32


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Windows over the last axes of an array."""

    inputs: Ints
    outputs: Ints
    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints

    @classmethod
    def of(
        cls, rank: int, x: Array, outputs: Ints, kernel: Ints, stride: Ints, *spacing: Ints
    ) -> "_Windows":
        settings = (per_axis(values, rank) for values in (kernel, stride or kernel, *spacing))
        return cls(x.shape[-rank:], outputs[-rank:], *settings)

    def pads(self, ndim: int) -> list[tuple[int, int]]:
        """Exactly what the windows cover: more with `ceil_mode`, less where a rest is left."""
        rows = zip(*dataclasses.astuple(self), strict=True)
        pads = [(p, (o - 1) * s + (k - 1) * d + 1 - n - p) for n, o, k, s, p, d in rows]
        return [(0, 0)] * (ndim - len(pads)) + pads

    def taps(self, x: Array, fill: Any) -> list[Array]:
        """For each position in the window, that element of every window."""
        padded = lax.pad(x, cast(fill, x.dtype), [(*pad, 0) for pad in self.pads(x.ndim)])
        lead = x.ndim - len(self.kernel)
        taps = []
        for position in itertools.product(*map(range, self.kernel)):
            starts = [p * d for p, d in zip(position, self.dilation, strict=True)]
            ends = [
                a + (o - 1) * s + 1
                for a, o, s in zip(starts, self.outputs, self.stride, strict=True)
            ]
            strides = [1] * lead + list(self.stride)
            taps.append(lax.slice(padded, [0] * lead + starts, [*x.shape[:lead], *ends], strides))
        return taps

    def reduce(self, operand: Any, initial: Any, combine: Any, ndim: int) -> Any:
        kernel, stride, dilation = (
            [1] * (ndim - len(values)) + list(values)
            for values in (self.kernel, self.stride, self.dilation)
        )
        pads = self.pads(ndim)
        return lax.reduce_window(operand, initial, combine, kernel, stride, pads, None, dilation)


def plane_of(x: Array, rank: int) -> Dim:
    """The last `rank` dimensions of an argument, as one."""
    return sum(context.dims_of_array(x)[-rank:], ()) or (extents.Factor(1),)


def _positions(x: Array, rank: int) -> Array:
    """Each element's flat position within its plane, or -1 in the padding."""
    plane = plane_of(x, rank)
    return extents.masked(extents.positions(plane), [plane], -1).reshape(x.shape[-rank:])


def _better(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """The greater value or a NaN, else the earlier position. Padding has position -1."""
    (best, best_at), (value, at) = first, second
    is_earlier = (value == best) & (at < best_at)
    wins = (at >= 0) & ((best_at < 0) | (value > best) | (value != value) | is_earlier)
    return jnp.where(wins, value, best), jnp.where(wins, at, best_at)


def _max_pool(rank: int, x: Array, *settings: Any) -> tuple[Array, Array]:
    windows = _Windows.of(rank, x, context.result_shape(), *settings[:4])
    floor = cast(lowest(x.dtype), x.dtype)
    if math.prod(windows.kernel) > _MOST_TAPS:
        operands = (x, jnp.broadcast_to(_positions(x, rank), x.shape))
        values, positions = windows.reduce(operands, (floor, np.int32(-1)), _better, x.ndim)
        return values, positions
    taps = windows.taps(x, floor)
    candidates = zip(taps, windows.taps(_positions(x, rank), -1), strict=True)
    positions = functools.reduce(_better, candidates)[1]
    return functools.reduce(lax.max, taps), jnp.broadcast_to(positions, taps[0].shape)


def scatter_to_positions(rank: int, grad: Array, x: Array, positions: Array) -> Array:
    """Add each gradient to the flat position, within the last `rank` axes, that it came from."""
    rows, length = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    grad = widen(grad).reshape(rows, -1)
    positions = cast(positions, np.int32).reshape(rows, -1)
    if extents.is_padded(plane := plane_of(x, rank)):
        positions = extents.places(plane, positions)
    index = jnp.arange(rows, dtype=np.int32)[:, None], positions
    return jnp.zeros((rows, length), grad.dtype).at[index].add(grad).reshape(x.shape)


def _max_pool_backward(rank: int, grad: Array, x: Array, *settings: Any) -> Array:
    windows = _Windows.of(rank, x, grad.shape, *settings[:4])
    if math.prod(windows.kernel) > _MOST_TAPS:
        return scatter_to_positions(rank, grad, x, settings[-1])
    chosen = cast(settings[-1], np.int32)
    shares = [
        jnp.where(chosen == at, widen(grad), 0) for at in windows.taps(_positions(x, rank), -1)
    ]
    gathered: Array = jax.linear_transpose(lambda a: windows.taps(a, 0), widen(x))(shares)[0]
    return gathered


def _average(
    rank: int,
    outputs: Ints,
    dims: Sequence[Dim],
    x: Array,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    windows = _Windows.of(rank, x, outputs, kernel, stride, padding, [1])
    sums = windows.reduce(x, np.zeros((), x.dtype), lax.add, x.ndim)
    divisor = cast(divisor_override or 1, x.dtype)
    for axis, (_, o, k, s, p, _) in enumerate(zip(*dataclasses.astuple(windows), strict=True)):
        n, starts = extents.size_of(dims[axis - rank]), np.arange(o, dtype=np.int32) * s - p
        low, high = (-p, n + p) if count_include_pad else (0, n)
        # Windows that lie in the padding cover nothing.
        counts = jnp.maximum(jnp.minimum(starts + k, high) - np.maximum(starts, low), 1)
        if not divisor_override:
            divisor = divisor * along(cast(counts, x.dtype), axis, rank)
    return lax.div(sums, jnp.broadcast_to(divisor, sums.shape))


def _avg_pool(rank: int, x: Array, *settings: Any) -> Array:
    return _average(rank, context.result_shape(), context.dims_of_array(x), widen(x), *settings)


def _avg_pool_backward(rank: int, grad: Array, x: Array, *settings: Any) -> Array:
    dims = context.dims_of_array(x)
    pull_back = jax.vjp(lambda a: _average(rank, grad.shape, dims, a, *settings), widen(x))[1]
    spread: Array = pull_back(widen(grad))[0]
    return spread


def _pad_windows(rank: int, form: Form, x: torch.Tensor, fill: Any, *settings: Any) -> None:
    kernel, stride, padding, dilation, ceil_mode = settings
    kernel, stride, padding, dilation = (
        per_axis(values, rank) for values in (kernel, stride or kernel, padding, dilation)
    )
    margins = []
    for taps, step, pad, gap in zip(kernel, stride, padding, dilation, strict=True):
        margin = 2 * pad - gap * (taps - 1) - 1
        # The last window may overhang, but must start before the input's end.
        margins.append(min(margin + step - 1, pad - 1) if ceil_mode else margin)
    inputs, outputs = labels_of_windows(form, x.shape[-rank:], stride, margins)
    form.label(x, ["n", "c", *inputs], fill)
    form.results = [["n", "c", *outputs]]


def _pad_max(rank: int, form: Form, x: torch.Tensor, *settings: Any) -> None:
    _pad_windows(rank, form, x, lowest_of(x), *settings[:5])


def _pad_average(rank: int, form: Form, x: torch.Tensor, *settings: Any) -> None:
    _pad_windows(rank, form, x, 0, *settings[:3], [1], settings[3])


def _pad_backward(pad: Any, rank: int, form: Form, grad: Any, x: Any, *rest: Any) -> None:
    """From the rule of the forward op. The positions of the maxima may come last."""
    pad(rank, form, x, *rest)
    for tensor in (grad, *rest[-1:]):
        form.label(tensor, form.results[0], 0)
    form.results = [form.labels[id(x)]]


def for_each_rank(name: str, function: Callable[..., Any], pad: Any = None, **options: Any) -> None:
    """Register the 2-D and 3-D ops of a name. `pad` is the forward op's rule, and takes the rank
    first, as the function does."""
    for rank in (2, 3):
        op = getattr(aten, name.format(rank))
        lowering(op, **options)(functools.partial(function, rank))
        if pad:
            rule = functools.partial(_pad_backward, pad) if name.endswith("_backward") else pad
            padding_rule(op)(functools.partial(rule, rank))


for_each_rank("max_pool{}d_with_indices", _max_pool, _pad_max)
for_each_rank("max_pool{}d_with_indices_backward", _max_pool_backward, _pad_max)
for_each_rank("avg_pool{}d", _avg_pool, _pad_average)
for_each_rank("avg_pool{}d_backward", _avg_pool_backward, _pad_average)
