"""Between a jagged tensor's rows, laid end to end, and a batch that is padded to one length."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import cast
from torchtpu.ops.kit.table import Unsupported, aten, lowering, stepwise

_UNPAD = aten._padded_dense_to_jagged_forward


def _boundaries(offsets: Sequence[Array], rows: int) -> Array:
    if len(offsets) != 1:
        raise Unsupported("it has several jagged dimensions")
    is_valid = (jnp.diff(offsets[0], prepend=0) >= 0) & (offsets[0] <= rows)
    message = "offsets must not fall, and must lie between 0 and the number of rows"
    context.check(is_valid, message, RuntimeError)
    return cast(offsets[0], np.int32)


@lowering(aten._jagged_to_padded_dense_forward)
def padded(values: Array, offsets: Sequence[Array], lengths: Sequence[int], fill: float) -> Array:
    ends = _boundaries(offsets, len(values))
    rows = ends[:-1, None] + lax.iota(np.int32, lengths[0])
    if is_exact := jnp.issubdtype(values.dtype, jnp.integer):
        limits = jnp.iinfo(values.dtype)
        fill = min(max(fill, limits.min), limits.max)
    filler = cast(int(fill) if is_exact else fill, values.dtype)
    with_filler = jnp.concatenate([values, jnp.full((1, *values.shape[1:]), filler)])
    return with_filler[jnp.where(rows < ends[1:, None], rows, len(values))]


@lowering(_UNPAD, use_meta=False)
def unpadded(batch: Array, offsets: Sequence[Array], total: int) -> Array:
    ends, rows = _boundaries(offsets, total), lax.iota(np.int32, total)
    owner = jnp.searchsorted(ends, rows, "right") - 1
    return batch.at[owner, rows - ends[owner]].get(mode="fill", fill_value=0)


@stepwise(_UNPAD, when=lambda batch, offsets, total=None: total is None)
def _unpadded_to_the_last_offset(batch: Any, offsets: Sequence[Any], total: None) -> Any:
    return _UNPAD(batch, offsets, int(offsets[-1][-1]))
