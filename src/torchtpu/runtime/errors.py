"""The errors that device work raises."""

import re

import torch

PEER_FAILED = (
    "Another rank met an error, such as an index out of range, so this collective's result is "
    "void and the writes after it were left out. See that rank's error, and repeat or skip the step"
)


class DeviceIndexError(IndexError, RuntimeError):
    """A bad index. PyTorch raises either type for one, depending on the op."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """An op produced a NaN or an infinity while `check_finite` was on."""


def explain(error: Exception) -> Exception:
    """A failure of XLA's as PyTorch would report it, without a traceback that holds tensors."""
    if torch.distributed.is_available() and isinstance(error, torch.distributed.DistError):
        return type(error)(*error.args)
    if re.search(r"Gloo [\w -]+ failed", str(error)):  # Also in each program that read its result.
        return torch.distributed.DistBackendError(
            f"A collective failed, probably because another rank has ended. XLA said: {error}"
        )
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return torch.OutOfMemoryError(
            f"tpu is out of memory. Free some tensors or use a smaller batch. XLA said: {error}"
        )
    return RuntimeError(": ".join([*getattr(error, "__notes__", ["tpu failed"]), str(error)]))
