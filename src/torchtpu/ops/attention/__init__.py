"""Attention. Each of PyTorch's forms describes its call as an `Attention`, which `passes` runs."""

from torchtpu.ops.attention import dense, packed, partial, ragged

__all__ = ["dense", "packed", "partial", "ragged"]
