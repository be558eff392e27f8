"""Streams, events and waiting. All streams feed one queue, which runs in order."""

import contextlib
from typing import Any

import torch

from torchtpu.device.selection import Device, check_device, current_device, is_initialized
from torchtpu.native import core

_SYNC_MODES = ("default", "warn", "error")


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: Any) -> Any:
        check_device(device)
        if identity.pop("pinned", None) is not None:
            raise NotImplementedError("All streams feed one queue, so leave out `pinned`.")
        options: dict[str, Any] = identity or {"device": "tpu", "priority": priority}
        return super().__new__(cls, **options)

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        """PyTorch's own refuses a subclass of `torch.Event`."""
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    """Recording an event that has timing waits for the device."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        options = {
            "enable_timing": enable_timing,
            "blocking": blocking,
            "interprocess": interprocess,
        }
        return super().__new__(cls, device="tpu", **options)

    def elapsed_time(self, end_event: torch.Event) -> float:
        """In milliseconds. PyTorch's own refuses a subclass of `torch.Event`."""
        if not isinstance(end_event, torch.Event):
            raise TypeError(f"elapsed_time takes an Event, but got {type(end_event).__name__}.")
        return float(core().elapsed_time(self, end_event))


def synchronize(device: Device = None) -> None:
    """Launch all recorded ops, wait for them, and raise the first error among them."""
    check_device(device)
    core().synchronize()


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """What a read that waits for the device does: `"default"`, `"warn"` or `"error"`, or 0 to 2."""
    if debug_mode not in (*_SYNC_MODES, *range(3)):
        raise ValueError(f"debug_mode must be one of {_SYNC_MODES} or 0 to 2, not {debug_mode!r}.")
    is_name = isinstance(debug_mode, str)
    core().set_sync_debug_mode(_SYNC_MODES.index(debug_mode) if is_name else int(debug_mode))


def get_sync_debug_mode() -> int:
    return core().sync_debug_mode()


def wait_for_compiles() -> None:
    """Block until every program that is compiling, also in the background, is in place."""
    if is_initialized():
        from torchtpu.programs import compile_pool

        core().flush()
        compile_pool.wait()


def current_stream(device: Device = None) -> Stream:
    check_device(device)
    return _stream_with_id(torch.accelerator.current_stream().stream_id)


def default_stream(device: Device = None) -> Stream:
    check_device(device)
    return _stream_with_id(0)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    """A context in which `stream` is the current stream."""
    return contextlib.nullcontext() if stream is None else stream


def _stream_with_id(stream_id: int) -> Stream:
    device_type = int(torch._C._autograd.DeviceType.PrivateUse1.value)
    return Stream(stream_id=stream_id, device_index=current_device(), device_type=device_type)
