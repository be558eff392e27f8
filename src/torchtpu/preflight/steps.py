"""Counts the steps of a script that does not say what a step is."""

import collections
import gc
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook


class LimitReached(BaseException):
    """Not an `Exception`, so that the script's own handlers let it through."""


class StepCounter:
    """A step is the first of these that a script has: a replay, an optimizer's step, a model's
    call, a host read."""

    def __init__(self, limit: int, on_step: Callable[[], None]) -> None:
        self._limit, self._on_step = limit, on_step
        self._counts: dict[str, collections.Counter[Hashable]] = {
            kind: collections.Counter() for kind in ("replay", "optimizer", "model", "read")
        }
        # Rises at anything that may end an iteration of some loop.
        self.iteration = 0
        self._running_modules: list[int] = []

    def install(self) -> None:
        register_optimizer_step_post_hook(lambda stepped, *_: self._note("optimizer", id(stepped)))
        nn.modules.module.register_module_forward_pre_hook(self._enter)
        nn.modules.module.register_module_forward_hook(self._leave, always_call=True)
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global")

    @property
    def _kind(self) -> str:
        return next((kind for kind, counts in self._counts.items() if counts), "read")

    @property
    def steps(self) -> int:
        return max(self._counts[self._kind].values(), default=0)

    def note_read(self, place: Hashable) -> None:
        self._note("read", place)

    def note_replay(self) -> None:
        self._note("replay", None)

    def _enter(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            self._running_modules.append(id(module))

    def _leave(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._running_modules[-1:]:
            self._running_modules.pop()
            if not self._running_modules:
                self._note("model", id(module))

    def _note(self, kind: str, source: Hashable) -> None:
        if torch.compiler.is_compiling():
            return
        self.iteration += 1
        self._counts[kind][source] += 1
        if kind != self._kind:
            return
        self._on_step()
        is_due = self._limit and self._counts[kind][source] % self._limit == 0
        if is_due and (kind in ("replay", "optimizer") or not _an_optimizer_exists()):
            raise LimitReached


def _an_optimizer_exists() -> bool:
    """Then its first step is still to come, as with gradient accumulation."""
    return any(issubclass(type(item), torch.optim.Optimizer) for item in gc.get_objects())
