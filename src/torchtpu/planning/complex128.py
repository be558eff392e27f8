"""A TPU has no complex128. Such tensors are stored as pairs of doubles; the host runs their ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.ops.kit.table import aten
from torchtpu.planning import fallback
from torchtpu.runtime.platform import has_tpu_limits


def is_copy_into(op: OpOverload, given: Sequence[Any]) -> bool:
    """The host fallback writes its results back with this very op, so it cannot run it."""
    return op is aten._copy_from.default and given[1].dtype == torch.complex128 and has_tpu_limits()


def copy_through_host(op: OpOverload, given: Sequence[Any]) -> None:
    source, target = given[:2]
    fallback.announce(op, "a TPU has no complex128")
    whole = torch.empty(0, dtype=torch.float64, device=target.device).set_(target.untyped_storage())
    on_host = whole.cpu()
    place = on_host.untyped_storage(), target.storage_offset(), target.shape, target.stride()
    view = torch.empty(0, dtype=target.dtype).set_(*place)
    view = view.conj() if target.is_conj() else view
    (view._neg_view() if target.is_neg() else view).copy_(source.cpu())
    whole.copy_(on_host)
