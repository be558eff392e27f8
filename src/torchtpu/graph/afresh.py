"""Sets aside what this thread has told PyTorch, for a trace in the middle of the user's work."""

import contextlib
from collections.abc import Iterator

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

_INCLUDED = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
_NONE = DispatchKeySet(DispatchKey.Undefined)


@contextlib.contextmanager
def thread_state() -> Iterator[None]:
    """Autograd is on, with no mode, autocast or transform.

    A new thread would be so too. But a finalizer that ran there could wait for a lock that the
    caller holds.
    """
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        temporarily_clear_interpreter_stack(),
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(_INCLUDED, _NONE),
        torch._C._DisableAutocast(),
    ):
        yield
