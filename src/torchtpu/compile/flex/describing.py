"""Describes a call of FlexAttention to the core that all attention shares."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.compile.flex import mods
from torchtpu.compile.flex.mods import Mod
from torchtpu.compile.flex.scalars import Captured
from torchtpu.ops.attention import blocks
from torchtpu.ops.attention.call import (
    BATCH,
    KEYS,
    QUERIES,
    Attention,
    Block,
    SoftCap,
    Spans,
    any_in_runs,
    scale_for,
    static,
)
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import Scalar, cast, math_dtype, widen

_SKIPPED, _PARTIAL, _FULL = np.int8(0), np.int8(1), np.int8(2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Listed:
    """A BlockMask. As in Inductor, the function is asked only about the partial blocks."""

    kinds: Array
    mod: Mod
    block_size: tuple[int, ...] = static()
    lengths: tuple[int, ...] = static()

    def _entries(self, kinds: Array, block: Block, axis: int) -> Array:
        size, length = self.block_size[axis - QUERIES], self.lengths[axis - QUERIES]
        count = block.shape[axis]
        if size >= length or (size % count == 0 and length % count == 0):
            return lax.dynamic_slice_in_dim(kinds, block.starts[axis] // size, 1, axis)
        if count % size == 0 and length % size == 0:
            part = lax.dynamic_slice_in_dim(kinds, block.starts[axis] // size, count // size, axis)
            return part.repeat(size, axis)
        return jnp.take(kinds, block.positions(axis) // size, axis, mode="clip")

    def kinds_in(self, block: Block) -> Array:
        rows = self._entries(block.take(self.kinds, [BATCH]), block, QUERIES)
        return self._entries(rows, block, KEYS)

    def allows(self, block: Block) -> Array:
        kinds, says = self.kinds_in(block), self.mod.over(block)[0]
        return (kinds == _FULL) | ((kinds == _PARTIAL) & says)

    def reaches(self, rows: Block, columns: int) -> Array:
        kinds = self._entries(rows.take(self.kinds, [BATCH]), rows, QUERIES)
        by_key = self._entries(kinds.max((0, 1, 2), keepdims=True), rows, KEYS)
        return any_in_runs(by_key.reshape(-1) != _SKIPPED, rows.shape[KEYS], columns)


@dataclasses.dataclass(frozen=True)
class _ScoreMod:
    mod: Mod
    # The same function's gradients, where they are needed, and the captured arrays that get one.
    joint: Mod | None
    wanted: Sequence[int]

    def apply(self, scores: Array, block: Block) -> Array:
        return jnp.broadcast_to(self.mod.over(block, scores)[0], scores.shape)

    def zero_gradients(self) -> list[Any]:
        return [widen(jnp.zeros_like(self.mod.captured[i].array)) for i in self.wanted]

    def pull_back(
        self, grad: Array, scores: Array, allowed: Array, block: Block, totals: list[Any]
    ) -> tuple[Array, list[Any]]:
        def products(arrays: list[Array]) -> tuple[Array, Array]:
            assert self.joint
            captured = [*self.joint.captured]
            for position, array in zip(self.wanted, arrays, strict=True):
                captured[position] = captured[position]._replace(array=array)
            joint = dataclasses.replace(self.joint, captured=captured)
            grad_scores, product = joint.over(block, scores, grad, allowed)
            return product.sum(), grad_scores

        assert self.joint
        arrays = [self.joint.captured[position].array for position in self.wanted]
        grads, grad_scores = jax.grad(products, has_aux=True)(arrays)
        return grad_scores, [*map(jnp.add, totals, grads)]


def _kinds(lists: Sequence[Any], counts: Sequence[int]) -> Array:
    """The lists of blocks as one table, with this many rows and columns."""
    front = (1,) * (3 - lists[0].ndim) + lists[0].shape[:-1]
    kinds = jnp.zeros((*front, *counts), np.int8)
    for kind, (lengths, columns) in ((_PARTIAL, lists[:2]), (_FULL, lists[2:])):
        if lengths is not None:
            is_listed = lax.iota(np.int32, columns.shape[-1]) < lengths[..., None]
            columns = jnp.where(is_listed, cast(columns, np.int32), counts[1])
            columns = columns.reshape(*front, *columns.shape[-2:])
            rows = [lax.broadcasted_iota(np.int32, columns.shape, axis) for axis in range(3)]
            kinds = kinds.at[(*rows, columns)].max(kind, mode="drop")
    return kinds


def attention(
    query: Array,
    key: Array,
    value: Array,
    lists: Sequence[Any],
    block_size: Sequence[int],
    identity: int,
    tensors: Sequence[Array],
    numbers: Sequence[Scalar],
    scale: Scalar,
    wanted: Sequence[int] | None = None,
) -> Attention:
    """`wanted` is given for the backward pass."""
    functions, dtype = mods.FUNCTIONS[identity], math_dtype(query.dtype)
    by_kind = {
        True: map(Captured.of_tensor, tensors, map(context.dims_of, context.argument(6))),
        False: map(Captured.of_number, numbers),
    }
    captured = [next(by_kind[is_tensor]) for is_tensor in functions.are_tensors]
    for_scores, for_mask = captured[: functions.score_count], captured[functions.score_count :]

    lengths = query.shape[2], key.shape[2]
    kinds = _kinds(lists, [-(-n // size) for n, size in zip(lengths, block_size, strict=True)])
    masks: list[Any] = [
        _Listed(kinds, mods.trace_mask(functions.mask, for_mask), (*block_size,), lengths)
    ]
    dims = context.work_dims((*query.shape[:3], key.shape[2]))
    if any(map(extents.is_padded, dims)):
        is_real = extents.is_real([*dims[:KEYS], ()])
        end = jnp.where(is_real, cast(extents.size_of(dims[KEYS]), np.int32), 0)
        masks.append(Spans(None, end.reshape(end.shape or (1,) * 4)))

    change: Any = None
    if cap := mods.soft_cap_in(functions.score):
        change = SoftCap(cap)
    elif wanted or not mods.is_identity(functions.score):
        positions = [i for i, is_tensor in enumerate(functions.are_tensors) if is_tensor]
        chosen = [positions[position] for position in wanted or ()]
        joint = None
        if wanted is not None:
            joint = mods.trace_joint(functions.score, for_scores, dtype, chosen)
        change = _ScoreMod(mods.trace_score(functions.score, for_scores, dtype), joint, chosen)
    return Attention(
        query,
        cast(key, query.dtype),
        cast(value, query.dtype),
        scale=scale_for(query, scale),
        precision=context.precision(query.dtype),
        block_size=int(np.clip(min(block_size), blocks.SMALL, blocks.LARGE)),
        masks=(*masks,),
        change=change,
    )


def check_indices(call: Attention) -> None:
    """Only where a function's answer counts."""
    listed: Any = call.masks[0]
    change = call.change if isinstance(call.change, _ScoreMod) else None

    def holds(block: Block, allowed: Array) -> Array:
        is_asked = listed.kinds_in(block) == _PARTIAL
        is_asked &= dataclasses.replace(call, masks=call.masks[1:]).allows(block)
        is_valid = (listed.mod.over(block)[1] | ~is_asked).all()
        if change and change.mod.has_checks:
            zero = jnp.zeros((1,) * 4, call.scale.dtype)
            is_valid &= (change.mod.over(block, zero)[1] | ~allowed).all()
        return is_valid

    if listed.mod.has_checks or (change and change.mod.has_checks):
        message = "score_mod or mask_mod indexes a tensor out of bounds, or divides an integer by 0"
        context.check(blocks.Walk(call).everywhere(holds), message)
