"""FlashAttention's ops, which `varlen_attn` and jagged tensors use: sequences laid end to end."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.attention import blocks, dropout, passes
from torchtpu.ops.attention.call import QUERIES, Attention, Results, Spans, scale_for
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import Scalar, along, cast
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import Unsupported, aten, lowering, precondition, require

# The longest sequence only sizes CUDA's grid. As an unread operand, it compiles nothing.
_NUMBERS = {
    "operands": ["max_q", "max_k", "dropout_p", "scale"],
    "special_values": {"dropout_p": [0]},
}
_QUERIES, _KEYS = ("q", None, None), ("k", None, None)


class _Sequences(NamedTuple):
    """For each query: its place in its sequence, that one's length, and where its keys lie."""

    place: Array
    length: Array
    first_key: Array
    key_count: Array
    slots: Array | None = None


def _size(x: Array, axis: int = 0) -> Any:
    return extents.size_of(context.dims_of_array(x)[axis])


def _is_real(x: Array) -> Array:
    return lax.iota(np.int32, len(x)) < _size(x)


def _boundaries(given: Array, tokens: Array, name: str) -> Array:
    """Padding is 0, and so becomes empty sequences."""
    ends = cast(lax.cummax(given), np.int32)
    is_valid = ~_is_real(given) | ((given == ends) & (given >= 0) & (given <= _size(tokens)))
    message = f"{name} must not fall, and must lie between 0 and the number of tokens"
    context.check(is_valid, message, RuntimeError)
    return ends


def _sequence_of(count: int, boundaries: Array) -> tuple[Array, Array]:
    """For each token, and whether it is in one at all."""
    tokens = lax.iota(np.int32, count)
    number = cast(jnp.searchsorted(boundaries, tokens, "right"), np.int32) - 1
    return number, (tokens >= boundaries[0]) & (tokens < boundaries[-1])


def _at(x: Array, indices: Array) -> Array:
    return cast(jnp.take(x, indices, 0, mode="clip"), np.int32)


def _packed(
    query: Array, key: Array, queries: Array, keys: Any, used: Any, pages: Any
) -> _Sequences:
    queries = _boundaries(queries, query, "cu_seq_q")
    number, is_inside = _sequence_of(len(query), queries)
    slots = None
    if pages is None:
        keys = _boundaries(keys, key, "cu_seq_k")
        first_keys, room = keys, jnp.diff(keys)
    else:
        first_keys = lax.iota(np.int32, len(pages)) * (pages.shape[1] * key.shape[1])
        room = jnp.full(len(pages), _size(pages, 1) * key.shape[1], np.int32)
        slots = _paged_slots(key, pages, used)
    if used is not None:
        fits = (used >= 0) & (used <= _at(room, lax.iota(np.int32, len(used))))
        message = "seqused_k must lie between 0 and the room that each sequence has for keys"
        context.check(fits, message, RuntimeError)
    if used is not None and pages is None:
        owner, has_owner = _sequence_of(len(key), keys)
        rows = lax.iota(np.int32, len(key))
        slots = jnp.where(has_owner & (rows - _at(keys, owner) < _at(used, owner)), rows, len(key))
    start = _at(queries, number)
    return _Sequences(
        place=lax.iota(np.int32, len(query)) - start,
        length=_at(queries, number + 1) - start,
        first_key=_at(first_keys, number),
        key_count=jnp.where(is_inside, _at(room if used is None else used, number), 0),
        slots=slots,
    )


def _paged_slots(pool: Array, pages: Array, used: Array) -> Array:
    """Slots beyond a sequence's end may hold anything, so they are not read."""
    count, size = pool.shape[:2]
    places = lax.iota(np.int32, pages.shape[1] * size)
    is_used = places < used[:, None]
    page = jnp.repeat(cast(pages, np.int32), size, 1)
    context.check(~is_used | ((page >= 0) & (page < count)), "block_table names no such page")
    return jnp.where(is_used, page * size + places % size, count * size).reshape(-1)


def _spans(sequences: _Sequences, is_causal: bool, left: int | None, right: int | None) -> Spans:
    """A sequence's last query lines up with its last key."""
    first, end = sequences.first_key, sequences.first_key + sequences.key_count
    diagonal = end - sequences.length + sequences.place
    right = 0 if is_causal else right
    if left is not None and 0 <= left < 2**30:
        first = jnp.maximum(first, diagonal - left)
    if right is not None and 0 <= right < 2**30:
        end = jnp.minimum(end, diagonal + right + 1)
    return Spans(along(first, QUERIES, 4), along(end, QUERIES, 4))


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
    block_table: Array | None = None,
    **_: Any,
) -> Attention:
    query, key, value = arrays
    if boundaries[0] is None:
        places = lax.iota(np.int32, query.shape[1])
        sequences = _Sequences(places, places[-1] + 1, places * 0, places * 0 + key.shape[1])
        dims = [*map(extents.exact, (len(query), query.shape[2], query.shape[1], key.shape[1]))]
    else:
        sequences = _packed(query, key, boundaries[0], boundaries[1], seqused_k, block_table)
        dims = [(), extents.exact(query.shape[1])]
        dims += [context.dims_of_array(x)[0] for x in (query, key)]
    key, value = (
        _heads_first(x) if sequences.slots is None else lax.collapse(x, 0, -2)[:, :, None]
        for x in (key, value)
    )
    return Attention(
        _heads_first(query),
        key,
        value,
        scale_for(query, scale),
        context.precision(value.dtype),
        blocks.SMALL,
        masks=(_spans(sequences, is_causal, window_size_left, window_size_right),),
        dropout=dropout.of(dims, *dropping),
        slots=sequences.slots,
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
    call = _described((query, key, value), rest, (dropout_p, *state), is_causal, **options)
    saved_state = lax.bitcast_convert_type(jnp.stack(state), np.uint64)
    return *_forward(call, query), saved_state, jnp.zeros((), np.uint64), jnp.zeros(0)


@lowering(aten._flash_attention_forward_no_dropout_inplace.default, **_NUMBERS)
def attention_into(out: Array, *arguments: Any, **options: Any) -> tuple[Array, Array]:
    output, log_total, *_ = attention(*arguments, **options)
    return log_total, output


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
