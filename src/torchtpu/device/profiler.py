"""`torch.tpu.profiler`: traces for XProf, and names for the work in them."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.fx.traceback

from torchtpu.device import streams as _streams
from torchtpu.profiling import kineto as _kineto
from torchtpu.profiling import tracer as _tracer
from torchtpu.runtime import origins as _origins

__all__ = ["TpuProfilerConfig", "named_scope", "trace"]


@contextlib.contextmanager
def trace(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Trace the device's work within a block. Open it with `xprof --logdir directory`."""
    folder = os.fspath(directory)
    _streams.synchronize()
    from torchtpu.profiling import xprof

    tracing = _tracer.Tracing(_tracer.Options())
    try:
        yield
        _streams.synchronize()
    finally:
        xprof.write(tracing.stop(), folder)


def named_scope(name: str) -> Any:
    """A context, or a decorator, that names the work within it, also under `torch.compile`."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"named_scope takes a name that is not empty, but got {name!r}.")
    if torch.compiler.is_compiling():  # A graph has no record_function.
        return torch.fx.traceback.annotate({_origins.ANNOTATION + name: name})
    return _NamedScope(name)


class _NamedScope(torch.profiler.record_function):
    def __call__(self, function: Any) -> Any:
        name = self.name

        @functools.wraps(function)
        def within_scope(*args: Any, **kwargs: Any) -> Any:
            with named_scope(name):
                return function(*args, **kwargs)

        return within_scope


class TpuProfilerConfig(torch.profiler._ExperimentalConfig):
    """As the `experimental_config` of `torch.profiler`, it has a trace for XProf written too."""

    def __init__(
        self,
        *,
        host_tracer_level: int = 2,
        device_tracer_level: int = 1,
        python_tracer_level: int = 0,
        run_dir: str | os.PathLike[str] | None = None,
        worker_rank: str | None = None,
        experimental_options: Mapping[str, bool | int | str] | None = None,
        check_experimental_options: bool = True,
    ) -> None:
        levels = host_tracer_level, device_tracer_level, python_tracer_level
        if not all(n in range(most + 1) for n, most in zip(levels, (3, 1, 1), strict=True)):
            raise ValueError(
                f"The host's tracer has levels 0 to 3, and the others 0 or 1, but got {levels}."
            )
        if not isinstance(worker_rank, str | None) or os.sep in (worker_rank or ""):
            raise TypeError(
                f"worker_rank must be a str fit for a file's name, not {worker_rank!r}."
            )
        advanced = dict(experimental_options or {})
        if not all(isinstance(value, int | str) for value in advanced.values()):
            raise TypeError(f"experimental_options takes bools, ints and strs, but got {advanced}.")
        options = _tracer.Options(*levels, advanced, check_experimental_options)
        folder = run_dir or os.environ.get("TORCH_TPU_PROFILER_OUTPUT_DIR") or tempfile.gettempdir()
        text = _kineto.config_text(options, os.fspath(folder), worker_rank)
        super().__init__(custom_profiler_config=text)
