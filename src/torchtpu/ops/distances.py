"""Distances between all pairs of rows."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.kit.numerics import cast, widen
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import aten, lowering, precondition, require


def _differences(x: Array, y: Array) -> Array:
    return widen(x)[..., :, None, :] - widen(y)[..., None, :, :]


@lowering(aten._cdist_forward)
def cdist(x: Array, y: Array, p: float, compute_mode: int | None = None) -> Array:
    gaps = jnp.abs(_differences(x, y))
    if p == 0:
        return jnp.sign(gaps).sum(-1)
    if p == math.inf:
        return gaps.max(-1, initial=0)
    if p == 1:
        return gaps.sum(-1)
    return jnp.sqrt(jnp.square(gaps).sum(-1)) if p == 2 else (gaps**p).sum(-1) ** (1 / p)


@lowering(aten._cdist_backward, use_meta=False)
def cdist_backward(grad: Array, x: Array, y: Array, p: float, distances: Array) -> Array:
    differences, distances = _differences(x, y), widen(distances)[..., None]
    gaps, slopes = jnp.abs(differences), jnp.sign(differences)
    if p == 0:
        slopes = jnp.zeros_like(slopes)
    elif p == math.inf:
        slopes *= cast(gaps, x.dtype) == distances
    elif p != 1:
        shares = gaps / distances if p == 2 else (gaps / distances) ** (p - 1)
        slopes = jnp.where((gaps == 0) | (distances == 0), 0, slopes * shares)
    return cast((widen(grad)[..., None] * slopes).sum(-2), x.dtype)


@padding_rule(aten._cdist_forward)
def _pad_cdist(form: Form, x: torch.Tensor, y: torch.Tensor, *_: Any) -> None:
    batch = range(max(x.dim(), y.dim()) - 2)
    form.label(x, [*batch, "x", None], 0)
    form.label(y, [*batch, "y", None], 0)
    form.results = [[*batch, "x", "y"]]


@padding_rule(aten._cdist_backward)
def _pad_cdist_backward(form: Form, grad: Any, x: Any, y: Any, p: float, distances: Any) -> None:
    _pad_cdist(form, x, y)
    form.label(grad, form.results[0], 0)
    form.label(distances, form.results[0], 0)
    form.results = [form.labels[id(x)]]


def _pairs(x: Array) -> tuple[Array, ...]:
    pairs = jnp.nonzero(~jnp.tri(len(x), dtype=bool), size=math.comb(len(x), 2))
    return tuple(cast(index, np.int32) for index in pairs)


@lowering(aten._pdist_forward)
def pdist(x: Array, p: float) -> Array:
    return cdist(x, x, p)[_pairs(x)]


@lowering(aten._pdist_backward)
def pdist_backward(grad: Array, x: Array, p: float, distances: Array) -> Array:
    def symmetric(values: Array) -> Array:
        upper = jnp.zeros((len(x), len(x)), values.dtype).at[_pairs(x)].set(values)
        return upper + upper.T

    return cdist_backward(symmetric(grad), x, x, p, symmetric(distances))


@precondition(aten._cdist_forward)
def _check_dtypes(x: torch.Tensor, y: torch.Tensor, *_: object) -> None:
    require(x.dtype == y.dtype, f"cdist expects one dtype, but got {x.dtype} and {y.dtype}")
