"""`torch.tpu.nvtx`: ranges that show in PyTorch's profiler."""

import threading
from typing import Any

from torchtpu.device.profiler import named_scope

__all__ = ["mark", "range", "range_end", "range_pop", "range_push", "range_start"]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Any] = []


_thread = _Thread()


def range(msg: str, *args: Any, **kwargs: Any) -> Any:
    """A context, or a decorator. The arguments fill the message's braces."""
    return named_scope(msg.format(*args, **kwargs) if args or kwargs else msg)


def range_start(msg: str) -> Any:
    """Pass its result to `range_end`."""
    (scope := named_scope(msg)).__enter__()
    return scope


def range_end(range_id: Any) -> None:
    range_id.__exit__(None, None, None)


def range_push(msg: str) -> int:
    """Returns the new range's depth, from 0."""
    _thread.open.append(range_start(msg))
    return len(_thread.open) - 1


def range_pop() -> int:
    """Returns the depth of the range that it ends, or -1 if none is open."""
    if not _thread.open:
        return -1
    range_end(_thread.open.pop())
    return len(_thread.open)


def mark(msg: str) -> None:
    range_end(range_start(msg))
