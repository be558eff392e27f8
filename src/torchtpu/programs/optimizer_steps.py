"""Tells the core, and a capture, where an optimizer's step begins and ends."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchtpu.native import core
from torchtpu.programs import host_state

Listener = Callable[[torch.optim.Optimizer], None]
# Dynamo would compile an optimizer again for each new hook, so captures use the ones here.
_listeners: list[tuple[Listener, Listener]] = []
_stepping: list[torch.optim.Optimizer] = []


@contextlib.contextmanager
def captured(before: Listener, after: Listener = lambda _: None) -> Iterator[None]:
    """Calls these around each step that is captured within the block."""
    _listeners.append((before, after))
    try:
        yield
    finally:
        _listeners.pop()
        _stepping.clear()


def watch() -> None:
    core().watch_optimizer_steps()
    register_optimizer_step_pre_hook(_begin)
    register_optimizer_step_post_hook(_end)


def _is_eager() -> bool:
    return not torch.compiler.is_compiling() and not core().is_in_bad_fork()


def _begin(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The first of `args` is the optimizer, and the second its closure."""
    if not _is_eager():
        return None
    if _listeners and core().is_capturing():
        _listeners[-1][0](optimizer)
        _stepping.append(optimizer)
    elif core().is_spmd() and not core().is_capturing():
        put_back = host_state.saved(optimizer)
        core().undo_on_failure(lambda _: put_back())
    core().set_in_optimizer_step(True)
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": _outside_step(closure)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _outside_step(args[1]), *args[2:]), kwargs
    return None


def _outside_step(closure: Callable[..., Any]) -> Callable[..., Any]:
    """A closure runs the model, whose sizes may vary."""

    @functools.wraps(closure)
    def run(*args: Any, **kwargs: Any) -> Any:
        core().set_in_optimizer_step(False)
        loss = closure(*args, **kwargs)
        core().set_in_optimizer_step(True)
        return loss

    return run


def _end(optimizer: Any, *_: object) -> None:
    if _is_eager():
        if _listeners and optimizer in _stepping:  # The capture may have ended within the step.
            _stepping.remove(optimizer)
            _listeners[-1][1](optimizer)
        core().end_optimizer_step()
