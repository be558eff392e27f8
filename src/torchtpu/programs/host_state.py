"""What an optimizer and its schedulers keep on the host, for a step that may have to be undone.

An eager step waits for its checks first. A step that is one program with its checks cannot.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_schedulers: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[LRScheduler]]
_schedulers = weakref.WeakKeyDictionary()


def _is_scheduled(optimizer: Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups)


def find_schedulers(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers."""
    if not _is_scheduled(optimizer):
        return []
    found = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    return [each for each in found if getattr(each, "optimizer", None) is optimizer]


def saved_settings(optimizer: Optimizer) -> Callable[[], None]:
    """Gives a function that puts the groups and the schedulers back as they are now."""
    if optimizer not in _schedulers and _is_scheduled(optimizer):
        _schedulers[optimizer] = weakref.WeakSet(find_schedulers(optimizer))
    return _saved([*optimizer.param_groups, *map(vars, _schedulers.get(optimizer, ()))])


def saved(optimizer: Optimizer) -> Callable[[], None]:
    """The same, with the step counts and with which state has been made yet."""
    states = [*optimizer.state.values()]
    values = (value for entries in (*states, *optimizer.param_groups) for value in entries.values())
    on_host = [(x, x.clone()) for x in values if isinstance(x, torch.Tensor) and x.is_cpu]
    parts = saved_settings(optimizer), _saved([optimizer.state, *states])

    def put_back() -> None:
        for part in parts:
            part()
        for tensor, copy in on_host:
            tensor.detach().copy_(copy)

    return put_back


def _saved(dictionaries: list[Any]) -> Callable[[], None]:
    copies = [*map(dict, dictionaries)]

    def put_back() -> None:
        for dictionary, copy in zip(dictionaries, copies, strict=True):
            dictionary.clear()
            dictionary.update(copy)

    return put_back
