"""Tokens come as [batch, tokens, ...]. One of zeros neither decays the state nor writes to it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.pallas import Padding, custom_jax_kernel

_CHUNK = 64
# A TPU would round to bfloat16, and the state would carry each error along.
_IN_FLOAT32 = "highest"
_OF_DELTA_RULE = Padding("bt__, bt__, bt__, bt_, bt_, b___ -> bt__, b___")


@custom_jax_kernel(padding=_OF_DELTA_RULE)
def gated_delta_steps(*given: Any) -> tuple[Array, Array]:
    """Each token decays the state, and then corrects its key's entry towards its value."""
    *by_token, state, normalizes = given

    def step(state: Array, token: Any) -> tuple[Array, Array]:
        query, key, value, log_decay, rate = token
        state = jnp.exp(log_decay)[..., None] * state
        correction = rate * (value - (key[..., None] * state).sum(2))
        state += key[..., None] * correction[:, :, None]
        return state, (query[..., None] * state).sum(2)

    query, key, *others = (_by_head(x, state.shape[1]).swapaxes(0, 1) for x in by_token)
    tokens = *_scaled(query, key, normalizes), *others
    state, outputs = lax.scan(jax.checkpoint(step), state.astype(np.float32), tokens)
    return outputs.swapaxes(0, 1).astype(by_token[0].dtype), state


@custom_jax_kernel(padding=_OF_DELTA_RULE)
@jax.default_matmul_precision(_IN_FLOAT32)
def gated_delta_rule(*given: Any) -> tuple[Array, Array]:
    """The same as `gated_delta_steps`, with a few products for each chunk of tokens."""
    *by_token, state, normalizes = given
    (_, length, heads, _), dtype = by_token[2].shape, by_token[0].dtype
    query, key, value, log_decay, rate = (_in_chunks(x, heads) for x in by_token)
    (query, key), so_far = _scaled(query, key, normalizes), log_decay.cumsum(3)
    between = _decay_between(so_far)
    # Within a chunk, each correction depends linearly on those before it.
    inverse = _inverse(rate * between * (key @ key.mT))

    def step(state: Array, chunk: Any) -> tuple[Array, Array]:
        query, key, value, rate, so_far, between, inverse = chunk
        kept, last = jnp.exp(so_far), so_far[..., -1:, :]
        corrections = inverse @ (rate * (value - kept * (key @ state)))
        output = kept * (query @ state) + (between * (query @ key.mT)) @ corrections
        return jnp.exp(last) * state + (key * jnp.exp(last - so_far)).mT @ corrections, output

    chunks = query, key, value, rate, so_far, between, inverse
    state, outputs = lax.scan(jax.checkpoint(step), state.astype(np.float32), chunks)
    return _by_token(outputs, length).astype(dtype), state


@custom_jax_kernel(padding=Padding("bt__, bt_, _, bt__, bt__, b___ -> bt__, b___"))
@jax.default_matmul_precision(_IN_FLOAT32)
def chunked_scan(
    x: Array, steps: Array, rates: Array, writes: Array, reads: Array, state: Array
) -> tuple[Array, Array]:
    """Mamba2's. All of a head's state decays at one rate, so a chunk is a few products."""

    def step(state: Array, chunk: Any) -> tuple[Array, Array]:
        x, steps, writes, reads = chunk
        added, so_far = x * steps, (steps * rates.astype(np.float32)[:, None, None]).cumsum(2)
        within, last = _decay_between(so_far) * (reads @ writes.mT), so_far[..., -1:, :]
        output = within @ added + jnp.exp(so_far) * (reads @ state.mT)
        return jnp.exp(last) * state + (added * jnp.exp(last - so_far)).mT @ writes, output

    chunks = [_in_chunks(each, len(rates)) for each in (x, steps, writes, reads)]
    state, outputs = lax.scan(jax.checkpoint(step), state.astype(np.float32), chunks)
    return _by_token(outputs, x.shape[1]), state


@custom_jax_kernel(padding=Padding("bt_, bt_, __, bt_, bt_ -> bt_, b__"))
def selective_scan(
    x: Array, steps: Array, rates: Array, writes: Array, reads: Array
) -> tuple[Array, Array]:
    """Mamba's. Each element of the state has a rate of its own, so it goes token by token."""
    dtype = jnp.promote_types(x.dtype, np.float32)

    def step(state: Array, token: Any) -> tuple[Array, Array]:
        x, steps, writes, reads = (each.astype(dtype) for each in token)
        decay = jnp.exp(steps[..., None] * rates.astype(dtype))
        state = decay * state + (steps * x)[..., None] * writes[:, None]
        return state, (state * reads[:, None]).sum(2)

    tokens = [each.swapaxes(0, 1) for each in (x, steps, writes, reads)]
    state = jnp.zeros((len(x), *rates.shape), dtype)
    state, outputs = lax.scan(jax.checkpoint(step), state, tokens)
    return outputs.swapaxes(0, 1).astype(x.dtype), state


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Of the matrices with ones on the diagonal, and these elements below it.

    Each round joins pairs of inverted blocks. A solver would go row by row on a TPU, and on the
    stand-in it leaves LAPACK's threads spinning.
    """
    rows, columns = np.indices((_CHUNK, _CHUNK))
    joined_in = np.where(rows > columns, np.frexp(rows ^ columns)[1], 0)

    def join(number: Array, blocks: Array) -> Array:
        return blocks - blocks @ jnp.where(joined_in == number, lower, 0) @ blocks

    pairs = np.eye(_CHUNK, dtype=np.float32) - jnp.where(joined_in == 1, lower, 0)
    inverse: Array = lax.fori_loop(2, _CHUNK.bit_length(), join, pairs)
    return inverse


@_inverse.defjvp
@jax.default_matmul_precision(_IN_FLOAT32)
def _change_of_inverse(given: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*given)
    return inverse, -inverse @ jnp.tril(*changes, -1) @ inverse


def _scaled(query: Array, key: Array, normalizes: bool) -> tuple[Array, Array]:
    if normalizes:
        query, key = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (query, key))
    return query * query.shape[-1] ** -0.5, key


def _by_head(x: Array, heads: int) -> Array:
    """As [batch, tokens, heads, width]."""
    return x.astype(np.float32).reshape(*x.shape[:3], -1).repeat(heads // x.shape[2], 2)


def _in_chunks(x: Array, heads: int) -> Array:
    """As [chunks, batch, heads, tokens, width]."""
    x = jnp.pad(_by_head(x, heads), [(0, 0), (0, -x.shape[1] % _CHUNK), (0, 0), (0, 0)])
    return x.reshape(len(x), -1, _CHUNK, heads, x.shape[3]).transpose(1, 0, 3, 2, 4)


def _by_token(chunks: Array, length: int) -> Array:
    _, batch, heads, _, width = chunks.shape
    return chunks.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, width)[:, :length]


def _decay_between(so_far: Array) -> Array:
    """From each token of a chunk to each later one, given the logarithms from its start."""
    return jnp.exp(jnp.where(np.tri(_CHUNK, dtype=bool), so_far - so_far.mT, -np.inf))
