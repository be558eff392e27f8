"""Sparse COO tensors: a pair of plain tensors, with kernels that are made of plain ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The CPU's kernels for these only handle the pair, or call other ops on it.
_ON_ANY_DEVICE = """
    _coalesced_ _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _values abs abs_ clone copy_ copy_sparse_to_sparse_
    dense_dim empty.memory_format empty_like indices is_coalesced isinf isnan neg neg_ neg.out
    permute resize_as_sparse_ sparse_dim sparse_resize_ sparse_resize_and_clear_ sqrt sqrt_ values
    zero_
"""
_KEY = "SparsePrivateUse1"
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for name in _ON_ANY_DEVICE.split():
        kernel = torch.library.get_kernel(f"aten::{name}", "SparseCPU")
        _library.impl(name, functools.partial(_call, kernel), _KEY, with_keyset=True)
    kernels: dict[str, Callable[..., Tensor]] = {
        "_coalesce": _coalesced,
        "_to_dense": _to_dense,
        "sparse_mask": _masked,
        "add.Tensor": _sum,
        "add_.Tensor": _add_to,
        "sub.Tensor": lambda x, y, alpha=1: _sum(x, y, -alpha),
        "sub_.Tensor": lambda x, y, alpha=1: _add_to(x, y, -alpha),
        "mul.Tensor": _times,
        "mul_.Tensor": _in_place(_times),
        "mul.out": lambda x, y, out: out.copy_(_times(x, y)),
        "div.out": lambda x, y, out: out.copy_(_over(x, y)),
        "div.Tensor": _over,
        "div_.Tensor": _in_place(_over),
        "mm": _product,
        "addmm": _added_product,
        "pow.Tensor_Scalar": _power,
        "sum": lambda x, dtype=None: x._values().sum(dtype=dtype),
    }
    for name, function in kernels.items():
        _library.impl(name, function, _KEY)
    for name in ("_to_sparse", "_to_sparse.sparse_dim"):
        _library.impl(name, _from_dense, "PrivateUse1")


def _call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return kernel.call_boxed(*args, **kwargs)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _made(indices: Tensor, values: Tensor, shape: Any, is_coalesced: bool) -> Tensor:
    options: dict[str, Any] = {"is_coalesced": is_coalesced, "check_invariants": False}
    return torch.sparse_coo_tensor(indices, values, shape, **options)


def _like(x: Tensor, values: Tensor) -> Tensor:
    return _made(x._indices().clone(), values, x.shape, x.is_coalesced())


def _keys(x: Tensor) -> Tensor:
    """Each entry's place in row-major order."""
    keys = x._indices().new_zeros(x._nnz())
    for size, row in zip(x.shape, x._indices(), strict=False):
        keys = keys * size + row
    return keys


def _coalesced(x: Tensor) -> Tensor:
    if x._nnz() < 2:
        return x.clone()._coalesced_(True)
    keys, places = _keys(x).unique(return_inverse=True)
    values = x._values().new_zeros(len(keys), *x._values().shape[1:])
    indices = x._indices().new_zeros(x.sparse_dim(), len(keys))
    indices[:, places] = x._indices()
    return _made(indices, values.index_add_(0, places, x._values()), x.shape, True)


def _from_dense(x: Tensor, sparse_dim: int | None = None, **options: Any) -> Tensor:
    if options.get("layout") not in (None, torch.sparse_coo):
        raise NotImplementedError("tpu's only sparse layout is COO. Call .to_sparse() for that.")
    rank = x.dim() if sparse_dim is None else sparse_dim
    rank -= options.get("dense_dim") or 0
    _require(0 < rank <= x.dim(), f"A sparse tensor on tpu needs 1 to {x.dim()} sparse dimensions.")
    is_used = (x != 0).reshape(*x.shape[:rank], math.prod(x.shape[rank:])).any(-1)
    indices = is_used.nonzero().T.contiguous()
    return _made(indices, x[(*indices,)], x.shape, True)


def _to_dense(x: Tensor, dtype: Any = None, masked_grad: Any = None) -> Tensor:
    _require(dtype is None, "to_dense takes no dtype for a sparse tensor. Convert its result.")
    return _add_to(x._values().new_zeros(x.shape), x)


def _check_shapes(x: Tensor, y: Tensor) -> None:
    _require(x.shape == y.shape, f"Sparse operands need one shape, not {x.shape} and {y.shape}.")
    if x.is_sparse and y.is_sparse and x._nnz() and y._nnz():
        _require(x.sparse_dim() == y.sparse_dim(), "They need as many sparse dimensions.")


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    _check_shapes(x, mask)
    if not x.is_sparse:
        return _like(mask, x[(*mask._indices(),)])
    if not (x := x.coalesce())._nnz():
        return _like(mask, torch.zeros_like(mask._values(), dtype=x.dtype))
    keys, wanted = _keys(x), _keys(mask)
    places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    is_absent = (keys[places] != wanted).view(-1, *[1] * x.dense_dim())
    return _like(mask, x._values()[places].masked_fill(is_absent, 0))


def _scaled(x: Tensor, alpha: Any) -> Tensor:
    return x._values() if alpha == 1 else x._values() * alpha


def _add_to(x: Tensor, y: Any, alpha: Any = 1) -> Tensor:
    if x.is_sparse:
        return x.copy_(_sum(x, y, alpha))
    _check_shapes(x, y)
    _require(torch.can_cast(y.dtype, x.dtype), f"Cannot add {y.dtype} to a tensor of {x.dtype}.")
    return x.index_put_((*y._indices(),), _scaled(y, alpha).to(x.dtype), accumulate=True)


def _sum(x: Tensor, y: Any, alpha: Any = 1) -> Tensor:
    is_sparse = torch.is_tensor(y) and y.is_sparse
    _require(is_sparse, "add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    dtype = torch.promote_types(x.dtype, y.dtype)
    if not x.is_sparse:
        return _add_to(x.to(dtype, copy=True), y, alpha)
    _check_shapes(x, y)
    if not (x._nnz() and y._nnz()):
        return x.to(dtype, copy=True) if x._nnz() else _like(y, y._values().to(dtype) * alpha)
    indices = torch.cat([x._indices(), y._indices()], 1)
    total = _made(indices, torch.cat([x._values(), _scaled(y, alpha)]), x.shape, False)
    # Otherwise a momentum would grow with every step.
    return _coalesced(total) if total._nnz() > math.prod(x.shape[: x.sparse_dim()]) else total


def _times(x: Any, y: Any) -> Tensor:
    x, y = (x, y) if torch.is_tensor(x) and x.is_sparse else (y, x)
    if not torch.is_tensor(y) or not (y.dim() or y.is_sparse):
        return _like(x, x._values() * y)
    return _like(x, x._values() * _masked(y if y.is_sparse else y.expand(x.shape), x)._values())


def _over(x: Tensor, y: Any) -> Tensor:
    is_number = not torch.is_tensor(y) or not (y.dim() or y.is_sparse)
    _require(is_number, "A sparse tensor can only be divided by a number.")
    return _like(x, x._values() / y)


def _power(x: Tensor, exponent: Any) -> Tensor:
    _require(exponent != 0, "A sparse tensor to the power 0 would be dense. Call .to_dense().")
    return _like(x := x.coalesce(), x._values() ** exponent)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def write(x: Tensor, y: Any) -> Tensor:
        result = function(x, y)
        return x.copy_(result if x.is_sparse else result.to_dense())

    return write


def _product(x: Tensor, y: Tensor) -> Tensor:
    if x.is_sparse and y.is_sparse:
        raise NotImplementedError("tpu cannot multiply two sparse matrices. Make one dense.")
    if y.is_sparse:
        return _product(y.t(), x.t()).t()
    _require(
        (x.sparse_dim(), x.dim(), y.dim(), x.dtype) == (2, 2, 2, y.dtype) and x.size(1) == len(y),
        f"Cannot multiply {[*x.shape]} of {x.dtype} by {[*y.shape]} of {y.dtype}.",
    )
    rows, columns = x._indices()
    return y.new_zeros(len(x), y.size(1)).index_add_(0, rows, y[columns] * x._values()[:, None])


def _added_product(bias: Tensor, x: Tensor, y: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = _product(x, y) * alpha
    return product if beta == 0 else product.add_(bias, alpha=beta)
