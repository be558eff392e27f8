"""Replaying whole steps."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from torchtpu.device.modes import EagerMode, get_eager_mode
from torchtpu.native import core
from torchtpu.native.protocol import Graph

F = TypeVar("F", bound=Callable[..., Any])


def capture(step: F) -> F:
    """Return a function like `step` that, after a few calls, replays it as one program."""
    if not callable(step):
        raise TypeError(f"capture takes a function, but got {type(step).__name__}.")

    made: dict[None, Any] = {}

    def captured_step() -> Any:
        if not made:
            from torchtpu.capture.step import CapturedStep  # Imports JAX.

            made.setdefault(None, CapturedStep(step))  # Threads may get here together.
        return made[None]

    @functools.wraps(step, updated=())
    def captured(*args: Any, **kwargs: Any) -> Any:
        is_within_another = torch.compiler.is_compiling() or core().is_capturing()
        if is_within_another:
            return step(*args, **kwargs)
        if get_eager_mode() is EagerMode.DEBUG:
            return captured_step().run_plainly(args, kwargs)
        return captured_step()(args, kwargs)

    return cast(F, captured)


def graph(cuda_graph: Any, pool: Any = None, stream: Any = None, **_: Any) -> Any:
    """A context that captures into the graph. There is one queue and one pool of memory."""
    return cuda_graph


def is_current_stream_capturing() -> bool:
    return core().is_capturing()


def new_graph(keep_graph: bool) -> Graph:
    from torchtpu.capture import graph  # Imports JAX.
    from torchtpu.device import startup

    return graph.Graph(keep_graph, lambda segment: startup.hooks().choose_executable(segment))
