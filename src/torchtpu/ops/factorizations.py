"""Matrix factorizations. General eigenvalues and LDL have no XLA form, and run on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import cast, is_complex
from torchtpu.ops.kit.table import Op, aten, lowering, precondition, require, stepwise
from torchtpu.ops.kit.tpu_variants import by_platform


def adjoint(x: Array) -> Array:
    return jnp.conj(x.mT)


def diagonal(x: Array) -> Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def identity_like(x: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-2], x.shape[-1], dtype=x.dtype), x.shape)


def _first_failure(failed: Array) -> Array:
    """LAPACK's `info`: the first true position along the last axis, from 1, or 0 if none is."""
    size = failed.shape[-1]
    first = jnp.where(failed, lax.iota(np.int32, size), size).min(-1, initial=size)
    return jnp.where(first < size, first + 1, 0)


def _unused(index: int) -> Array:
    return jnp.zeros(context.result_shape(index), context.result_dtype(index))


def raises_from_info(op: Op, name: str) -> None:
    """With `check_errors`, wait for `info` and raise at the call, where callers catch it."""

    @stepwise(op, when=lambda *_, check_errors, **__: check_errors)
    def checked(matrix: torch.Tensor, *args: Any, check_errors: bool, **options: Any) -> Any:
        results = op(matrix, *args, **options)
        aten._linalg_check_errors(results[-1], name, is_matrix=matrix.dim() == 2)
        return results


raises_from_info(aten.linalg_cholesky_ex, "linalg.cholesky_ex")
raises_from_info(aten.linalg_lu_factor_ex, "torch.linalg.lu_factor_ex")


def _eliminated(a: Array) -> Array:
    """LU without pivoting, packed. A column whose pivot is 0 is left as it is."""
    rows, columns = lax.iota(np.int32, a.shape[-2])[:, None], lax.iota(np.int32, a.shape[-1])

    def eliminate(j: Array, a: Array) -> Array:
        row, column = lax.dynamic_index_in_dim(a, j, -2), lax.dynamic_index_in_dim(a, j, -1)
        pivot = lax.dynamic_index_in_dim(row, j, -1)
        factors = column / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(columns == j, factors, jnp.where(columns > j, a - factors * row, a))
        return jnp.where(rows > j, below, a)

    return lax.fori_loop(np.int32(0), np.int32(min(a.shape[-2:])), eliminate, a) if a.size else a


@lowering(aten.linalg_cholesky_ex)
def cholesky(a: Array, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    a = adjoint(a) if upper else a
    lower = lax.linalg.cholesky(a, symmetrize_input=False)
    failed = ~(diagonal(lower).real > 0)

    def by_elimination() -> tuple[Array, Array]:
        """XLA answers a failure with NaNs alone, so this finds the minor that caused it."""
        packed = _eliminated(jnp.tril(a) + adjoint(jnp.tril(a, -1)))
        pivots = diagonal(packed).real
        unit = jnp.tril(packed, -1) + identity_like(a)
        scales = jnp.where(pivots > 0, jnp.sqrt(pivots), pivots)
        return jnp.tril(unit * scales[..., None, :]), ~(pivots > 0)

    lower, failed = lax.cond(failed.any(), by_elimination, lambda: (lower, failed))
    return adjoint(lower) if upper else lower, _first_failure(failed)


def _legacy_cholesky(a: torch.Tensor, upper: bool) -> torch.Tensor:
    factor, info = torch.linalg.cholesky_ex(a, upper=upper)
    aten._linalg_check_errors(info, "cholesky", is_matrix=a.dim() == 2)
    return factor


if hasattr(aten, "cholesky"):  # It is gone from torch 2.15.
    stepwise(aten.cholesky)(_legacy_cholesky)


@lowering(aten.linalg_lu_factor_ex)
def lu_factor(a: Array, pivot: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    """Pivots count from 1, as in LAPACK."""
    if pivot and a.size:
        packed, pivots, _ = lax.linalg.lu(a)
    else:
        packed, shape = _eliminated(a), diagonal(a).shape
        pivots = lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    return packed, pivots + 1, _first_failure(diagonal(packed) == 0)


def row_order(pivots: Array, rows: int) -> Array:
    """Row i of L @ U is row `order[i]` of the matrix that was factored."""
    return lax.linalg.lu_pivots_to_permutation(pivots - 1, rows)


def check_pivots(pivots: Array, rows: int) -> None:
    message = "pivots must be between 1 and the number of rows, as lu_factor returns them"
    context.check((pivots >= 1) & (pivots <= rows), message, RuntimeError)


def _unpacked(packed: Array, pivots: Array, data: bool, permutation: bool) -> tuple[Array, ...]:
    rows, rank = packed.shape[-2], min(packed.shape[-2:])
    lower, upper = packed[..., :rank], packed[..., :rank, :]
    return (
        row_order(pivots, rows)[..., None, :] == lax.iota(np.int32, rows)[:, None]
        if permutation
        else _unused(0),
        jnp.tril(lower, -1) + identity_like(lower) if data else _unused(1),
        jnp.triu(upper) if data else _unused(2),
    )


@lowering(aten.lu_unpack)
def lu_unpack(packed: Array, pivots: Array, data: bool, permutation: bool) -> tuple[Array, ...]:
    if permutation:
        require(pivots.shape == diagonal(packed).shape, "LU_pivots does not match LU_data's shape")
        check_pivots(pivots, packed.shape[-2])
    return _unpacked(packed, pivots, data, permutation)


@lowering(aten.linalg_lu)
def lu(a: Array, pivot: bool) -> tuple[Array, ...]:
    packed, pivots, _ = lu_factor(a, pivot)
    return _unpacked(packed, pivots, True, pivot)


def _for_determinant(a: Array) -> tuple[Array, Array, Array]:
    """The permutation's sign, and the factors. Autograd expects the transpose's where PyTorch's
    own kernels save a copy by it."""
    transposes = context.argument(0).is_contiguous() and not is_complex(a.dtype)
    packed, pivots, _ = lu_factor(a.mT if transposes else a)
    swaps = jnp.sum(pivots != lax.iota(np.int32, a.shape[-1]) + 1, -1, dtype=np.int32)
    return cast(1 - 2 * (swaps % 2), a.dtype), packed, pivots


@lowering(aten._linalg_det)
def det(a: Array) -> tuple[Array, ...]:
    sign, packed, pivots = _for_determinant(a)
    return sign * diagonal(packed).prod(-1), packed, pivots


@lowering(aten._linalg_slogdet)
def slogdet(a: Array) -> tuple[Array, ...]:
    sign, packed, pivots = _for_determinant(a)
    entries = diagonal(packed)
    return sign * jnp.sign(entries).prod(-1), jnp.log(jnp.abs(entries)).sum(-1), packed, pivots


@lowering(aten.linalg_qr)
def qr(a: Array, mode: str) -> tuple[Array, Array]:
    if a.size == 0:
        return identity_like(_unused(0)), _unused(1)
    q, r = lax.linalg.qr(a, full_matrices=mode == "complete")
    return _unused(0) if mode == "r" else q, r


@lowering(aten.geqrf, use_meta=False)
def geqrf(a: Array) -> tuple[Array, Array]:
    if a.size == 0:
        return a, diagonal(a)
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, scales


@lowering(aten.linalg_householder_product)
def householder_product(reflectors: Array, scales: Array) -> Array:
    if scales.size == 0:
        return identity_like(reflectors)
    return lax.linalg.householder_product(reflectors, scales)


@lowering(aten.ormqr)
def ormqr(reflectors: Array, scales: Array, x: Array, left: bool, transpose: bool) -> Array:
    count = min(reflectors.shape[-2:])
    require(scales.shape[-1] == count, f"torch.ormqr: tau.shape[-1] must be equal to {count}")
    if count == 0:
        return x
    reflectors = reflectors[..., :count]
    return lax.linalg.ormqr(reflectors, scales, x, left=left, transpose=transpose)


@lowering(aten._linalg_eigh)
def eigh(a: Array, triangle: str, compute_vectors: bool) -> tuple[Array, Array]:
    a = a if triangle.upper() == "L" else adjoint(a)
    strict = jnp.tril(a, -1)
    whole = jnp.where(identity_like(a) != 0, a.real, strict + adjoint(strict))
    vectors, values = _where_finite(whole, lambda x: lax.linalg.eigh(x, symmetrize_input=False))
    return values, vectors if compute_vectors else _unused(1)


def _where_finite(a: Array, factor: Callable[[Array], Any]) -> list[Array]:
    """NaNs for each matrix that is not finite, on which an iterative method may never stop."""
    is_finite = jnp.isfinite(a).all((-2, -1))

    def masked(x: Array, other: float) -> Array:
        return jnp.where(lax.broadcast_in_dim(is_finite, x.shape, range(is_finite.ndim)), x, other)

    return [masked(part, np.nan) for part in factor(masked(a, 0))]


def singular(a: Array, **options: bool) -> Any:
    decompose = functools.partial(lax.linalg.svd, **options)
    return by_platform(decompose, decompose, a)  # For its 32-bit lowering.


@lowering(aten._linalg_svd)
def svd(a: Array, full_matrices: bool, compute_uv: bool, driver: str | None = None) -> list[Array]:
    if a.size == 0:
        return [identity_like(_unused(0)), _unused(1), identity_like(_unused(2))]
    message = (
        "The algorithm failed to converge because the input matrix contained non-finite values"
    )
    context.check(~jnp.isnan(a), message, torch.linalg.LinAlgError)
    if compute_uv:
        return _where_finite(a, lambda x: singular(x, full_matrices=full_matrices))
    (values,) = _where_finite(a, lambda x: [singular(x, compute_uv=False)])
    return [_unused(0), values, _unused(2)]


@precondition(aten.linalg_cholesky_ex, aten.linalg_lu_factor_ex, aten.linalg_lu, aten.linalg_qr)
@precondition(aten._linalg_det, aten._linalg_slogdet, aten._linalg_eigh, aten._linalg_svd)
@precondition(aten.geqrf, aten.linalg_householder_product, aten.ormqr)
def check_matrix(a: torch.Tensor, *_: object, **__: object) -> None:
    require(a.dim() >= 2, "The input tensor must have at least 2 dimensions.")
    require(
        a.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128),
        f"Expected a floating point or complex matrix of at least 32 bits. Got {a.dtype}",
    )
