"""The writes that PyTorch allows, with a warning, on a tensor whose elements share memory.

Each is made on the storage instead, at the addresses that the op selects.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.graph.views import Geometry
from torchtpu.ops.kit.table import aten

# From the addresses and the op's other arguments to the addresses written, the values, and
# whether they accumulate.
_SELECTIONS: dict[Any, Callable[..., tuple[torch.Tensor, Any, bool]]] = {
    aten.masked_fill_: lambda at, mask, value: (at[mask.expand_as(at)], value, False),
    aten.index_fill_: lambda at, dim, index, value: (at.movedim(dim, 0)[index], value, False),
    aten._index_put_impl_: lambda at, key, value, adds, _: (aten.index(at, key), value, adds),
    aten.index_put_: lambda at, key, value, adds: (aten.index(at, key), value, adds),
}


def applies(op: OpOverload, given: Sequence[Any]) -> bool:
    return op.overloadpacket in _SELECTIONS and Geometry.of(given[0]).is_expanded


def write(op: OpOverload, given: Sequence[Any]) -> torch.Tensor:
    target, *rest = given
    message = f"Use of {op.overloadpacket.__name__} on expanded tensors is deprecated."
    warnings.warn(f"{message} Please clone() the tensor first.", stacklevel=2)
    span = Geometry.of(target).span
    addresses = torch.arange(span, device=target.device).as_strided(target.shape, target.stride())
    selected, values, accumulates = _SELECTIONS[op.overloadpacket](addresses, *rest)
    values = torch.as_tensor(values, dtype=target.dtype, device=target.device)
    target.as_strided([span], [1]).index_put_((selected,), values, accumulates)
    return target
