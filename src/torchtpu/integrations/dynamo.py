"""Makes `"tpu"` the default backend, and tells Dynamo about the device."""

from typing import Any

import torch
from torch._dynamo import convert_frame, device_interface, trace_rules
from torch._dynamo.backends import registry

from torchtpu import device as tpu
from torchtpu.compile import backend, fake_layouts, fake_products
from torchtpu.runtime import events


class Interface(device_interface.DeviceInterface):
    """Dynamo's own for `tpu` cannot synchronize, and denies dtypes that work here."""

    device, Event, Stream = tpu.device, tpu.Event, tpu.Stream

    class Worker:
        current_device = staticmethod(tpu.current_device)
        get_device_properties = staticmethod(tpu.get_device_properties)
        set_device = staticmethod(tpu.set_device)

    current_device = staticmethod(tpu.current_device)
    current_stream = staticmethod(tpu.current_stream)
    device_count = staticmethod(tpu.device_count)
    is_available = staticmethod(tpu.is_available)
    is_bf16_supported = staticmethod(tpu.is_bf16_supported)
    memory_allocated = staticmethod(tpu.memory_allocated)
    set_device = staticmethod(tpu.set_device)
    set_stream = staticmethod(tpu.set_stream)
    stream = staticmethod(tpu.stream)
    synchronize = staticmethod(tpu.synchronize)


device_interface.get_registered_device_interfaces()  # Registers the built-in one, to be replaced.
for _name in ("tpu", *(f"tpu:{index}" for index in range(max(8, tpu.device_count())))):
    device_interface.register_interface_for_device(_name, Interface)

# These act on the runtime, so a call to one is a graph break.
for _name in (
    "native",
    "runtime",
    "shapes",
    "device.memory",
    "device.modes",
    "device.random",
    "device.shapes",
    "device.streams",
):
    trace_rules.add(f"torchtpu.{_name}")


fake_layouts.install()
fake_products.install()


_find_reasons = convert_frame.get_and_maybe_log_recompilation_reasons


def _tell_retrace(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
    """There is a reason for each earlier trace, starting with the one that was last used."""
    reasons = _find_reasons(entries, frame, *args, **kwargs)
    reason = reasons[0].partition("\n")[0].split(": ", 1)[-1] if reasons else "a guard has failed"
    events.note(events.Kind.RETRACE, frame.f_code.co_name, reason)
    return reasons


# Dynamo gives its reasons only to its own log.
convert_frame.get_and_maybe_log_recompilation_reasons = _tell_retrace  # type: ignore[assignment]

_call_inductor = torch._TorchCompileInductorWrapper.__call__


def _inductor_unless_on_tpu(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    if backend.uses_tpu(graph, inputs):
        return backend.compile_graph(graph, inputs)
    return _call_inductor(self, graph, inputs, **options)


# Libraries spell out backend="inductor" as their default, and Inductor cannot run `tpu` tensors.
# PyTorch has no setting that chooses a backend by device.
torch._TorchCompileInductorWrapper.__call__ = _inductor_unless_on_tpu  # type: ignore[assignment, method-assign]

if registry.get_default_backend() == "inductor":
    registry.set_default_backend("tpu")
