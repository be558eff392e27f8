"""The C++ core, built on first use because PyTorch's C++ ABI changes with each release."""

from torchtpu.native.loader import build, core

__all__ = ["build", "core"]
