"""What each collective computes, on one rank's array."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.distributed import exchanges
from torchtpu.distributed.exchanges import Groups
from torchtpu.ops.kit.numerics import is_exact, is_float
from torchtpu.ops.kit.tpu_variants import by_platform

_COMBINE: dict[str, Callable[..., Array]] = {
    "SUM": jnp.add,
    "PRODUCT": jnp.multiply,
    "MIN": jnp.minimum,
    "MAX": jnp.maximum,
    "BAND": jnp.bitwise_and,
    "BOR": jnp.bitwise_or,
    "BXOR": jnp.bitwise_xor,
}
_FEWEST_BYTES_BY_HAND, _MOST_BYTES_BY_HAND = 2**14, 2**23
_HIGHEST = np.iinfo(np.int32).max


class Payload(NamedTuple):
    """`option` is a reduction's name, or the position of a root or a sender within its group."""

    kind: str
    option: Any
    dtype: np.dtype
    shape: tuple[int, ...]
    result_shape: tuple[int, ...]

    def apply(self, x: Array, groups: Groups) -> Array:
        body = functools.partial(_BODIES[self.kind], groups=groups, option=self.option)
        if jnp.iscomplexobj(x):
            parts = body(jnp.stack([x.real, x.imag], -1)).reshape(*self.result_shape, 2)
            return lax.complex(parts[..., 0], parts[..., 1])
        return body(x).reshape(self.result_shape)

    @property
    def argument(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def __str__(self) -> str:
        option = "" if self.option == "" else f" ({self.option})"
        return f"{self.kind}{option} of {self.dtype}{[*self.shape]}"


def _all_reduce(x: Array, groups: Groups, option: str) -> Array:
    if option == "AVG":
        return _averaged(_all_reduce(x, groups, "SUM"), groups)
    if option == "SUM" and x.dtype != np.bool_:
        if x.nbytes < _FEWEST_BYTES_BY_HAND:
            return exchanges.all_reduce(x, groups)
        return _summed(exchanges.all_reduce, _reduced_in_shares, x, groups)
    if option in ("MAX", "MIN") and x.dtype.itemsize <= 4 and x.dtype != np.uint32:
        return _extreme(x, groups, option == "MIN")
    return _reduced_in_shares(x, groups, option)


def _summed(
    own: Callable[..., Array], by_hand: Callable[..., Array], x: Array, groups: Groups
) -> Array:
    """At middling sizes, XLA's CPU client moves data three times as fast as it sums it."""
    if x.nbytes > _MOST_BYTES_BY_HAND:
        return own(x, groups)
    return by_platform(lambda x: by_hand(x, groups, "SUM"), lambda x: own(x, groups), x)


def _reduced_in_shares(x: Array, groups: Groups, option: str) -> Array:
    rows = jnp.pad(x.reshape(-1), (0, -x.size % len(groups[0]))).reshape(len(groups[0]), -1)
    shares = _all_gather(_reduced_rows(rows, groups, option), groups)
    return shares.reshape(-1)[: x.size].reshape(x.shape)


def _reduced_rows(x: Array, groups: Groups, option: str) -> Array:
    rows = _all_to_all(x, groups)
    return lax.fori_loop(1, len(rows), lambda i, y: _COMBINE[option](y, rows[i]), rows[0])


def _extreme(x: Array, groups: Groups, is_least: bool) -> Array:
    """XLA's own maximum drops NaNs, so floats go as integers that have the same order."""

    def ordered(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & _HIGHEST)

    flip = np.int32(-is_least)
    if not is_float(x.dtype):
        return (exchanges.maximum(x.astype(np.int32) ^ flip, groups) ^ flip).astype(x.dtype)
    keys = ordered(lax.bitcast_convert_type(x.astype(np.float32), np.int32)) ^ flip
    keys = exchanges.maximum(jnp.where(jnp.isnan(x), _HIGHEST, keys), groups)
    return lax.bitcast_convert_type(ordered(keys ^ flip), np.float32).astype(x.dtype)


def _reduce_scatter(x: Array, groups: Groups, option: str) -> Array:
    x = x.reshape(len(groups[0]), -1)
    if option == "AVG":
        return _averaged(_reduce_scatter(x, groups, "SUM"), groups)
    if option == "SUM" and x.dtype != np.bool_ and x.dtype.itemsize < 8:
        # Small ones go by hand too. The CPU client's own would shrink its sockets' buffers to fit
        # them, and the group's later collectives would crawl.
        return _summed(exchanges.summed_rows, _reduced_rows, x, groups)
    return _reduced_rows(x, groups, option)


def _averaged(total: Array, groups: Groups) -> Array:
    # The number of ranks may not fit a narrow integer.
    wide = total.astype(np.int32) if is_exact(total.dtype) and total.dtype.itemsize < 4 else total
    return lax.div(wide, jnp.asarray(len(groups[0]), wide.dtype)).astype(total.dtype)


def _all_gather(x: Array, groups: Groups, option: str = "") -> Array:
    return _as_bits(exchanges.stacked, x, groups)


def _all_to_all(x: Array, groups: Groups, option: str = "") -> Array:
    return _as_bits(exchanges.swapped_rows, x.reshape(len(groups[0]), -1), groups)


def _scatter(x: Array, groups: Groups, option: int) -> Array:
    return _all_to_all(x, groups)[option]


def _broadcast(x: Array, groups: Groups, option: int) -> Array:
    def from_root(bits: Array, groups: Groups) -> Array:
        if not is_exact(bits.dtype):
            return exchanges.stacked(bits, groups)[option]
        is_root = exchanges.position(groups) == option
        return exchanges.all_reduce(jnp.where(is_root, bits, 0), groups)

    return _as_bits(from_root, x, groups)


def _send(x: Array, groups: Groups, option: int) -> Array:
    return _as_bits(exchanges.sent, x, tuple((pair[option], pair[1 - option]) for pair in groups))


def _as_bits(move: Callable[[Array, Groups], Array], x: Array, groups: Groups) -> Array:
    """So that -0.0, denormals and NaNs arrive as they are. A TPU cannot do this to a float64."""
    if x.dtype == np.bool_:
        return move(x.astype(np.uint8), groups) != 0
    if not is_float(x.dtype) or x.dtype == np.float64:
        return move(x, groups)
    bits = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(move(bits, groups), x.dtype)


_BODIES: dict[str, Callable[..., Array]] = {
    "all_gather": _all_gather,
    "all_reduce": _all_reduce,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
    "reduce_scatter": _reduce_scatter,
    "scatter": _scatter,
    "send": _send,
}
