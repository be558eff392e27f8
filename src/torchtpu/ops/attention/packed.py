"""FlashAttention's ops, which `varlen_attn` and jagged tensors use: sequences laid end to end."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native.own_ops import paged_attention
from torchtpu.ops.attention import blocks, dropout, paged, passes, sequences
from torchtpu.ops.attention.call import Attention, Results, scale_for
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import Scalar
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import Unsupported, aten, lowering, precondition, require, stepwise

# The longest sequence only sizes CUDA's grid. As an unread operand, it compiles nothing.
_NUMBERS = {
    "operands": ["max_q", "max_k", "dropout_p", "scale"],
    "special_values": {"dropout_p": [0]},
}
_QUERIES, _KEYS = ("q", None, None), ("k", None, None)


def _heads_first(x: Array) -> Array:
    return (x[None] if x.ndim == 3 else x).swapaxes(1, 2)


def _like(x: Array, model: Array) -> Array:
    return x.swapaxes(1, 2).reshape(model.shape)


def _described(
    arrays: Sequence[Array],
    boundaries: Sequence[Any],
    dropping: Sequence[Any],
    is_causal: bool,
    *,
    scale: Scalar,
    window_size_left: int | None,
    window_size_right: int | None,
    seqused_k: Array | None = None,
    **_: Any,
) -> Attention:
    query, key, value = arrays
    if boundaries[0] is None:
        places = lax.iota(np.int32, query.shape[1])
        own = sequences.Sequences(places, places[-1] + 1, places * 0, places * 0 + key.shape[1])
        dims = [*map(extents.exact, (len(query), query.shape[2], query.shape[1], key.shape[1]))]
    else:
        own = sequences.packed(query, key, boundaries[0], boundaries[1], seqused_k)
        dims = [(), extents.exact(query.shape[1])]
        dims += [context.dims_of_array(x)[0] for x in (query, key)]
    key, value = (_heads_first(x) if own.slots is None else x[:, :, None] for x in (key, value))
    return Attention(
        _heads_first(query),
        key,
        value,
        scale_for(query, scale),
        context.precision(value.dtype),
        blocks.SMALL,
        masks=(own.spans(window_size_left, 0 if is_causal else window_size_right),),
        dropout=dropout.of(dims, *dropping),
        slots=own.slots,
    )


def _forward(call: Attention, query: Array) -> tuple[Array, Array]:
    if 0 in call.whole.shape or not call.key.size:
        output = jnp.zeros_like(call.query)
        results = Results(output, jnp.full(output.shape[:3], -np.inf, np.float32))
    else:
        results = passes.forward(call)
    return _like(results.output, query), results.log_total[0 if query.ndim == 3 else ...]


@lowering(aten._flash_attention_forward.default, **_NUMBERS)
def attention(query: Array, key: Array, value: Array, *rest: Any, **options: Any) -> Any:
    dropout_p, is_causal = rest[4:6]
    state = dropout.new_state(dropout_p)
    if (table := options.get("block_table")) is None:
        call = _described((query, key, value), rest, (dropout_p, *state), is_causal, **options)
        results = _forward(call, query)
    else:
        given = query, (key, value), table, rest[0], options["seqused_k"]
        results = paged.in_tiles(paged.described(*given, *_scale_and_window(is_causal, options)))
    saved_state = lax.bitcast_convert_type(jnp.stack(state), np.uint64)
    return *results, saved_state, jnp.zeros((), np.uint64), jnp.zeros(0)


def _scale_and_window(is_causal: bool, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    right = 0 if is_causal else options.get("window_size_right")
    return options.get("scale"), options.get("window_size_left"), right


@lowering(aten._flash_attention_forward_no_dropout_inplace.default, **_NUMBERS)
def attention_into(out: Array, *arguments: Any, **options: Any) -> tuple[Array, Array]:
    output, log_total, *_ = attention(*arguments, **options)
    return log_total, output


def _may_share_pages(query: Any, key: Any, *_: Any, block_table: Any = None, **__: Any) -> bool:
    return block_table is not None and key.dim() == 4 and key.stride(2) == 2 * key.size(3)


@stepwise(aten._flash_attention_forward.default, when=_may_share_pages)
def _on_shared_pages(query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
    """Keys and values that alternate in one pool are read where they lie."""
    _check_attention(query, key, value, *rest, **options)
    shape = (*key.shape[:2], 2 * key.size(2), key.size(3))
    alternate = (
        key.untyped_storage() is value.untyped_storage()
        and key.stride() == value.stride()
        and (key.stride(3), value.storage_offset() - key.storage_offset()) == (1, shape[3])
    )
    if alternate:
        pages = key.as_strided(shape, (*key.stride()[:2], shape[3], 1))
    else:
        pages = torch.stack([key, value], 3).view(shape)
    given = query, pages, options["block_table"], rest[0], options["seqused_k"]
    results = paged_attention()(*given, *_scale_and_window(rest[5], options), None, None)
    unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return *results, *unused, query.new_empty(0)


@stepwise(
    aten._flash_attention_forward_no_dropout_inplace.default,
    when=lambda out, *arguments, **options: _may_share_pages(*arguments, **options),
)
def _on_shared_pages_into(out: Any, *arguments: Any, **options: Any) -> Any:
    _check_attention_into(out, *arguments, **options)
    output, log_total, *_ = _on_shared_pages(*arguments, **options)
    out.copy_(output)
    return log_total


@lowering(aten._flash_attention_backward, **_NUMBERS)
def attention_backward(
    grad: Array, query: Array, key: Array, value: Array, *rest: Any, **options: Any
) -> list[Array]:
    output, log_total, *boundaries, dropout_p, is_causal, state, _ = rest
    arrays = query, key, value
    if not (query.size and key.size):
        return [*map(jnp.zeros_like, arrays)]
    dropping = dropout_p, *lax.bitcast_convert_type(state, np.int64)
    call = _described(arrays, boundaries, dropping, is_causal, **options)
    if boundaries[0] is not None:
        log_total = log_total[None]
    saved = Results(_heads_first(output), log_total)
    grads = passes.backward(call, saved, Results(_heads_first(grad), jnp.zeros_like(log_total)))
    return [*map(_like, grads, arrays)]


@padding_rule(aten._flash_attention_forward.default)
def _pad_attention(
    form: Form, query: Any, key: Any, value: Any, *rest: Any, **options: Any
) -> None:
    if rest[0] is None:
        raise Unsupported("its sequences are not packed")
    pages = options.get("block_table")
    form.label(query, _QUERIES)
    for tensor in (key, value) if pages is None else ():
        form.label(tensor, _KEYS)
    for tensor in rest[:2]:
        form.label(tensor, ["boundaries"], 0)
    form.label(options.get("seqused_k"), ["sequences"], 0)
    form.label(pages, ["sequences", "pages"], 0)
    form.compact.update(["q", "k", "boundaries", "sequences", "pages"])
    form.results = [_QUERIES, ["q"], ()]


@padding_rule(aten._flash_attention_forward_no_dropout_inplace.default)
def _pad_attention_into(form: Form, out: Any, *arguments: Any, **options: Any) -> None:
    _pad_attention(form, *arguments, **options)
    form.label(out, _QUERIES)
    form.results = [["q"]]


@padding_rule(aten._flash_attention_backward)
def _pad_attention_backward(form: Form, grad: Any, *rest: Any, **_: Any) -> None:
    _pad_attention(form, *rest[:3], *rest[5:])
    form.label(grad, _QUERIES)
    form.label(rest[3], _QUERIES, 0)
    form.label(rest[4], ["q"], -math.inf)
    form.results = [_QUERIES, _KEYS]


@precondition(aten._flash_attention_forward.default)
def _check_attention(
    query: Any, key: Any, value: Any, queries: Any, keys: Any, *rest: Any, **options: Any
) -> None:
    used, pages = options.get("seqused_k"), options.get("block_table")
    shapes = f"{[*query.shape]}, {[*key.shape]} and {[*value.shape]}"
    require(
        query.is_floating_point() and query.dtype == key.dtype == value.dtype,
        "varlen_attn needs queries, keys and values of one float dtype, but got "
        f"{query.dtype}, {key.dtype} and {value.dtype}. Convert them with .to().",
    )
    ranks = 4 if queries is None else 3, 3 if queries is not None and pages is None else 4
    require(
        (query.dim(), key.dim()) == ranks
        and key.shape == value.shape
        and query.size(-1) == key.size(-1)
        and query.size(-2) % key.size(-2) == 0,
        "varlen_attn needs [tokens, heads, width] of one width, or keys and values as "
        f"[pages, page size, heads, width] with a block_table, but got {shapes}.",
    )
    require(
        options.get("alibi_slopes") is None and not rest[4],
        "Flash attention on tpu has no ALiBi slopes or debug mask. Use flex_attention.",
    )
    require(pages is None or (used is not None and not rest[2]), "block_table needs seqused_k.")
    if queries is None:
        require(keys is None and used is None and pages is None, "varlen_attn needs cu_seq_q.")
        return
    require(keys is not None or pages is not None, "varlen_attn needs cu_seq_k or a block_table.")
    count = queries.numel() - 1
    wanted = {"cu_seq_q": (queries, 1, count + 1), "cu_seq_k": (keys, 1, count + 1)}
    wanted |= {"seqused_k": (used, 1, count), "block_table": (pages, 2, count)}
    for name, (tensor, rank, length) in wanted.items():
        is_integer = tensor is None or tensor.dtype in (torch.int32, torch.int64)
        require(
            tensor is None or (is_integer and tensor.dim() == rank and len(tensor) == length > 0),
            f"varlen_attn: for {count} sequences, {name} must be a {rank}-d int32 tensor of "
            f"length {length}.",
        )


@precondition(aten._flash_attention_forward_no_dropout_inplace.default)
def _check_attention_into(out: Any, query: Any, *rest: Any, **options: Any) -> None:
    _check_attention(query, *rest, **options)
    is_alike = (out.shape, out.dtype) == (query.shape, query.dtype)
    require(is_alike, "varlen_attn_out: out must have the queries' shape and dtype.")
