"""The linear attention of Qwen3.5 and its kin as one loop on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.device.overriding import are_plain_on_tpu
from torchtpu.integrations.patching import around
from torchtpu.pallas import Padding, custom_jax_kernel

_CHUNK = 64


# A token of zeros neither decays the state nor writes to it.
@custom_jax_kernel(padding=Padding("bt__, bt__, bt__, bt_, bt_, b___ -> bt__, b___"))
def gated_delta_rule(*given: Any) -> tuple[Array, Array]:
    """Each token decays the state, and then corrects its key's entry towards its value."""
    *by_token, state, normalizes = given
    (batch, length, heads, width), dtype = by_token[2].shape, by_token[0].dtype

    def in_chunks(x: Array) -> Array:
        """As [chunks, batch, heads, tokens, width]."""
        x = x.astype(np.float32).reshape(*x.shape[:3], -1).repeat(heads // x.shape[2], 2)
        x = jnp.pad(x, [(0, 0), (0, -length % _CHUNK), (0, 0), (0, 0)])
        return x.reshape(batch, -1, _CHUNK, heads, x.shape[3]).transpose(1, 0, 3, 2, 4)

    query, key, value, log_decay, rate = map(in_chunks, by_token)
    if normalizes:
        query, key = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (query, key))
    query, so_far = query * query.shape[-1] ** -0.5, log_decay.cumsum(3)
    between = jnp.exp(jnp.where(np.tri(_CHUNK, dtype=bool), so_far - so_far.mT, -np.inf))
    # Within a chunk, each correction depends linearly on those before it.
    overlaps = rate * between * (key @ key.mT)
    identity = jnp.broadcast_to(jnp.eye(_CHUNK, dtype=np.float32), overlaps.shape)
    options = {"left_side": True, "lower": True, "unit_diagonal": True}
    inverse = lax.linalg.triangular_solve(overlaps, identity, **options)

    def step(state: Array, chunk: Any) -> tuple[Array, Array]:
        query, key, value, rate, so_far, between, inverse = chunk
        kept, last = jnp.exp(so_far), so_far[..., -1:, :]
        corrections = inverse @ (rate * (value - kept * (key @ state)))
        output = kept * (query @ state) + (between * (query @ key.mT)) @ corrections
        return jnp.exp(last) * state + (key * jnp.exp(last - so_far)).mT @ corrections, output

    chunks = query, key, value, rate, so_far, between, inverse
    state, outputs = lax.scan(jax.checkpoint(step), state.astype(np.float32), chunks)
    outputs = outputs.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, width)
    return outputs[:, :length].astype(dtype), state


def loop_on_the_device(modeling: Any) -> None:
    @around(modeling, "torch_chunk_gated_delta_rule")
    def _(original: Any, *args: Any, **options: Any) -> Any:
        tensors = [*args, options.get("g"), options.get("beta")]
        is_packed = any(options.get(name) is not None for name in ("cu_seqlens", "seq_idx"))
        is_plain = are_plain_on_tpu(tensors) and not torch.compiler.is_exporting()
        if is_packed or not is_plain or len(args) != 3 or not args[0].numel():
            return original(*args, **options)
        (_, key, value), state = args, options.get("initial_state")
        if state is None:
            shape = value.size(0), value.size(2), key.size(3), value.size(3)
            state = value.new_zeros(shape, dtype=torch.float32)
        normalizes = bool(options.get("use_qk_l2norm_in_kernel"))
        output, state = gated_delta_rule(*tensors, state, normalizes)
        return output, state if options.get("output_final_state") else None
