"""Packed sequences by indexing. PyTorch slices for each length, which would compile for each."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpu.device.overriding import override


def install() -> None:
    override(torch.ops.aten._pack_padded_sequence.default, _pack)
    override(torch.ops.aten._pad_packed_sequence.default, _pad)


@dataclasses.dataclass
class Packing:
    # By time and sequence. The packed rows are its true elements, in order.
    is_active: np.ndarray

    @classmethod
    def of(cls, data: Tensor, batch_sizes: Tensor, length: int = 0) -> "Packing | None":
        sizes = _counts(batch_sizes)
        if sizes is None or data.dim() == 0 or sizes.sum() != len(data):
            return None
        sizes = np.pad(sizes, (0, max(length - len(sizes), 0)))
        return cls(np.arange(sizes[0]) < sizes[:, None])

    def mask(self) -> Tensor:
        return _uploaded(self.is_active)

    def packed(self, padded: Tensor) -> Tensor:
        times, sequences = (_uploaded(at.astype(np.int32)) for at in self.is_active.nonzero())
        return padded[times, sequences]

    def unpacked(self, data: Tensor) -> Tensor:
        """With arbitrary rows after each sequence's end."""
        rows = self.is_active.cumsum(dtype=np.int32).reshape(self.is_active.shape) - 1
        return data[_uploaded(rows)]


def _uploaded(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to("tpu")


def _counts(tensor: Tensor) -> np.ndarray | None:
    """None unless they are valid lengths or batch sizes."""
    if not (tensor.is_cpu and tensor.dim() == 1 and tensor.dtype == torch.int64 and len(tensor)):
        return None
    counts = np.array(tensor.tolist())
    return counts if counts[-1] > 0 and (np.diff(counts) <= 0).all() else None


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    counts = _counts(lengths)
    if counts is None or padded.dim() < 2 or not padded.numel():
        return None
    padded = padded.transpose(0, 1) if batch_first else padded
    if counts[0] > padded.size(0) or len(counts) != padded.size(1):
        return None
    is_active = np.arange(counts[0])[:, None] < counts
    return Packing(is_active).packed(padded), torch.from_numpy(is_active.sum(1, np.int64))


def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, value: Any, length: int) -> Any:
    packing = Packing.of(data, batch_sizes, length)
    if packing is None or 0 < length < len(batch_sizes):
        return None
    is_over = _uploaded(~packing.is_active)[(..., *[None] * (data.dim() - 1))]
    padded = packing.unpacked(data).masked_fill(is_over, value)
    lengths = torch.from_numpy(packing.is_active.sum(0, np.int64))
    return padded.transpose(0, 1) if batch_first else padded, lengths
