"""Makes `"tpu"` a PyTorch device, without starting the runtime."""

import sys

import torch

from torchtpu.device import (
    autocast,
    beside_cuda,
    capturing,
    coo,
    modes,
    packing,
    recurrent,
    second_order,
    shapes,
)
from torchtpu.native import core, own_ops
from torchtpu.native.protocol import EarlyHooks
from torchtpu.profiling import kineto, tracer
from torchtpu.runtime import collector, environment, origins, platform

_NAME = "tpu"


def register() -> None:
    """Everything that can be refused is checked before PyTorch is changed."""
    if getattr(torch, _NAME, None) is sys.modules["torchtpu.device"]:
        return
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone" or hasattr(torch, taken):
        raise RuntimeError(
            f"Another PrivateUse1 backend, {taken!r}, is already loaded, and PyTorch allows one in "
            "a process. Do not import it, or uninstall it. If it loads itself, set "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    platform.chosen_platform()
    platform.emulated_chip()
    beside_cuda.check_no_gpu_is_displaced()
    mode, check_finite = environment.initial_mode()
    dynamic_shapes = environment.dynamic_shapes()
    if core().is_too_late():
        raise RuntimeError(
            "torchtpu was imported too late: a backward pass has already run, so autograd can no "
            "longer add a device. Import torchtpu earlier, straight after torch."
        )

    platform.keep_libtpu_off_the_network()
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    profiling = kineto.Profile, origins.of_op, origins.Scope
    core().register_backend(EarlyHooks(_start, set_eval_frame, capturing.new_graph, *profiling))
    torch.utils.rename_privateuse1_backend(_NAME)
    core().register_graph()
    torch._register_device_module(_NAME, sys.modules["torchtpu.device"])
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    second_order.install()
    packing.install()
    recurrent.install()
    coo.install()
    own_ops.barrier()
    autocast.install()
    beside_cuda.explain_cudas_backward()
    modes.set_eager_mode(mode, check_finite=check_finite)
    shapes.set_dynamic_shapes(dynamic_shapes)


def _start() -> None:
    platform.platform()
    with collector.paused():  # Importing JAX would have it go through all of a job's objects.
        from torchtpu.device import startup

    startup.start()
    tracer.note_device_start()
