"""Products with quantized matrices, which are unpacked a few rows at a time.

A matrix is [outputs, inputs], with a scale for each block. Small numbers share a word, and the
first has the lowest bits. These are the encodings:

plain, e2m1: a float of 8 or 4 bits, times its scale.
int4: a signed integer, times its scale, plus its zero.
offset4, offset8: an unsigned integer less its zero, times its scale. Zeros are packed too, but down
    the rows. Without them the zero is the middle of the range.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native.own_ops import packed_matmul
from torchtpu.ops import grouped_matmul
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import DType, cast, math_dtype
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import lowering, precondition, require
from torchtpu.runtime.tiles import LANES

_BITS = {"plain": 8, "e2m1": 4, "int4": 4, "offset4": 4, "offset8": 8}
# So many elements are unpacked at once, in whole multiples of the matrix unit's width.
_MOST_UNPACKED = 2**19


@dataclasses.dataclass(frozen=True)
class _Stack:
    """Scales and zeros have a first axis of groups. To give codes one would copy them."""

    codes: Array
    scales: Array
    zeros: Array | None
    encoding: str
    block: Sequence[int]
    shape: Sequence[int]

    def rows(self, group: Array, top: Array, height: int, dtype: DType) -> Array:
        rows, bits = top + lax.iota(np.int32, height), _BITS[self.encoding]
        # Or XLA's CPU client converts all of a narrow matrix before the loop.
        codes, top = lax.optimization_barrier((self.codes, top))
        words = codes.view(f"uint{8 * codes.itemsize}").reshape(-1, *codes.shape[-2:])
        words = lax.dynamic_slice(words, (group, top, np.int32(0)), (1, height, words.shape[2]))[0]
        scales = _as_floats(self.scales.at[group, rows // self.block[0]].get(mode="clip"))
        numbers = self._decoded(_fields(words, bits)[:, : self.shape[1]])
        if self.encoding.startswith("offset"):
            numbers -= self._integer_zeros(group, rows, bits)
        matrix = numbers * self._spread(scales)
        if self.encoding == "int4" and self.zeros is not None:
            matrix += self._spread(cast(self.zeros.at[group, rows].get(mode="clip"), np.float32))
        return cast(matrix, dtype)

    def _decoded(self, fields: Array) -> Array:
        if self.encoding == "plain":
            return cast(fields.view(self.codes.dtype), np.float32)
        fields = cast(fields, np.int32)
        if self.encoding == "e2m1":
            size = fields & 7
            # 0 and 0.5 are its denormals. The others' bits are a float32's, with another bias.
            bits = jnp.where(size < 2, size * (126 << 23), (size + 252) << 22)
            return (bits | (fields & 8) << 28).view(np.float32)
        return cast((fields ^ 8) - 8 if self.encoding == "int4" else fields, np.float32)

    def _integer_zeros(self, group: Array, rows: Array, bits: int) -> Any:
        if self.zeros is None:
            return 2 ** (bits - 1)
        words = self.zeros.at[group, rows // (32 // bits)].get(mode="clip")
        zeros = (words >> (rows % (32 // bits) * bits)[:, None]) & (2**bits - 1)
        return self._spread(cast(zeros, np.float32))

    def _spread(self, by_block: Array) -> Array:
        return by_block.repeat(self.block[1], 1)[:, : self.shape[1]]


def _fields(words: Array, bits: int) -> Array:
    shifts = np.arange(0, 8 * words.itemsize, bits, dtype=words.dtype)
    return ((words[..., None] >> shifts) & (2**bits - 1)).reshape(len(words), -1)


def _as_floats(scales: Array) -> Array:
    """A byte is a power of two."""
    if scales.itemsize > 1:
        return cast(scales, np.float32)
    return (cast(scales.view(np.uint8), np.int32) << 23).view(np.float32)


def _product(stack: _Stack, is_gradient: bool, precision: Any, x: Array, group: Array) -> Array:
    outputs, inputs = stack.shape
    height = min(outputs, max(_MOST_UNPACKED // inputs // LANES, 1) * LANES)
    summed = (((1,), (int(not is_gradient),)), ((), ()))

    def add(number: Array, result: Array) -> Array:
        top = cast(jnp.minimum(number * height, outputs - height), np.int32)
        rows, part = stack.rows(group, top, height, x.dtype), x
        if is_gradient:  # The last rows overlap those before them.
            is_new = top + lax.iota(np.int32, height) >= number * height
            part = jnp.where(is_new, lax.dynamic_slice_in_dim(x, top, height, 1), 0)
        new = lax.dot_general(part, rows, summed, precision, result.dtype)
        return result + new if is_gradient else lax.dynamic_update_slice_in_dim(result, new, top, 1)

    zeros = jnp.zeros((len(x), stack.shape[is_gradient]), math_dtype(x.dtype))
    if height == outputs:
        return add(jnp.int32(0), zeros)
    return lax.fori_loop(np.int32(0), np.int32(-(-outputs // height)), add, zeros)


@lowering(packed_matmul())
def _multiply(x: Array, ends: Array | None, *rest: Any) -> Array:
    """Rows beyond the last group's end give zeros."""
    codes, *by_block, encoding, block, shape, is_gradient = rest
    scales, zeros = (z[None] if ends is None and z is not None else z for z in by_block)
    stack = _Stack(codes, scales, zeros, encoding, block, shape)
    product = functools.partial(_product, stack, is_gradient, context.precision(x.dtype))
    if ends is None:
        return product(x, jnp.int32(0))
    ends = grouped_matmul.checked(ends, context.dims_of(context.argument(0))[0])
    return grouped_matmul.by_groups(x, ends, shape[is_gradient], product)


@padding_rule(packed_matmul())
def _pad(form: Form, x: torch.Tensor, ends: torch.Tensor | None, *_: Any) -> None:
    form.label(x, ["rows", None])
    form.compact.update(["rows"] * (ends is not None))
    form.results = [["rows", None]]


@precondition(packed_matmul())
def _check(
    x: torch.Tensor, ends: Any, codes: torch.Tensor, scales: torch.Tensor, *rest: Any
) -> None:
    _, encoding, block, shape, is_gradient = rest
    require(
        x.is_floating_point() and x.size(1) == shape[not is_gradient],
        f"A quantized matrix of shape {shape} cannot multiply {[*x.shape]} of {x.dtype}.",
    )
    groups = [] if ends is None else [len(ends)]
    words = -(-shape[1] * _BITS[encoding] // (8 * codes.itemsize))
    blocks = [-(-size // each) for size, each in zip(shape, block, strict=True)]
    require(
        [*codes.shape] == [*groups, shape[0], words] and [*scales.shape] == [*groups, *blocks],
        f"A quantized matrix of shape {shape} in blocks of {block} cannot have codes of shape "
        f"{[*codes.shape]} and scales of shape {[*scales.shape]}. Load it with dequantize=True.",
    )
