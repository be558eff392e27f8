"""Which keys each query sees, where sequences are laid end to end."""

from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.attention.call import QUERIES, Spans
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import along, cast


class Sequences(NamedTuple):
    """For each query: its place in its sequence, that one's length, and where its keys lie."""

    place: Array
    length: Array
    first_key: Array
    key_count: Array
    slots: Array | None = None

    @classmethod
    def of(cls, count: int, boundaries: Array, first_keys: Array, key_counts: Array) -> "Sequences":
        number, is_inside = _sequence_of(count, boundaries)
        start = at(boundaries, number)
        return cls(
            place=lax.iota(np.int32, count) - start,
            length=at(boundaries, number + 1) - start,
            first_key=at(first_keys, number),
            key_count=jnp.where(is_inside, at(key_counts, number), 0),
        )

    def ranges(self, left: int | None, right: int | None) -> tuple[Array, Array]:
        """A sequence's last query lines up with its last key."""
        first, end = self.first_key, self.first_key + self.key_count
        diagonal = end - self.length + self.place
        if is_limit(left):
            first = jnp.maximum(first, diagonal - left)
        if is_limit(right):
            end = jnp.minimum(end, diagonal + right + 1)
        return first, end

    def spans(self, left: int | None, right: int | None) -> Spans:
        return Spans(*(along(x, QUERIES, 4) for x in self.ranges(left, right)))


def is_limit(side_of_window: int | None) -> TypeGuard[int]:
    return side_of_window is not None and 0 <= side_of_window < 2**30


def checked_boundaries(given: Array, tokens: Array, name: str) -> Array:
    """Padding is 0, and so becomes empty sequences."""
    ends = cast(lax.cummax(given), np.int32)
    is_padding = lax.iota(np.int32, len(given)) >= context.true_size(given, 0)
    is_valid = (given == ends) & (given >= 0) & (given <= context.true_size(tokens, 0))
    message = f"{name} must not fall, and must lie between 0 and the number of tokens"
    context.check(is_padding | is_valid, message, RuntimeError)
    return ends


def check_room(used: Array, room: Any) -> None:
    message = "seqused_k must lie between 0 and the room that each sequence has for keys"
    context.check((used >= 0) & (used <= room), message, RuntimeError)


def at(x: Array, indices: Array) -> Array:
    return cast(jnp.take(x, indices, 0, mode="clip"), np.int32)


def packed(query: Array, key: Array, queries: Array, keys: Array, used: Array | None) -> Sequences:
    queries = checked_boundaries(queries, query, "cu_seq_q")
    keys = checked_boundaries(keys, key, "cu_seq_k")
    if used is None:
        return Sequences.of(len(query), queries, keys, jnp.diff(keys))
    check_room(used, at(jnp.diff(keys), lax.iota(np.int32, len(used))))
    owner, has_owner = _sequence_of(len(key), keys)
    rows = lax.iota(np.int32, len(key))
    slots = jnp.where(has_owner & (rows - at(keys, owner) < at(used, owner)), rows, len(key))
    return Sequences.of(len(query), queries, keys, used)._replace(slots=slots)


def _sequence_of(count: int, boundaries: Array) -> tuple[Array, Array]:
    """For each token, and whether it is in one at all."""
    tokens = lax.iota(np.int32, count)
    number = cast(jnp.searchsorted(boundaries, tokens, "right"), np.int32) - 1
    return number, (tokens >= boundaries[0]) & (tokens < boundaries[-1])
