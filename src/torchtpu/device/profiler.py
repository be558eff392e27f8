"""Device traces for XProf. `torch.profiler` shows the host's side without this."""

import contextlib
import os
from collections.abc import Iterator

from torchtpu.device import streams as _streams

__all__ = ["trace"]


@contextlib.contextmanager
def trace(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Trace the device's work within a block. Open it with `xprof --logdir directory`."""
    _streams.synchronize()
    import jax.profiler

    with jax.profiler.trace(os.fspath(directory)):
        yield
        _streams.synchronize()
