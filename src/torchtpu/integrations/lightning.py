"""To Lightning, "tpu" means PyTorch/XLA, and mixed precision is for the CPU, MPS or CUDA."""

from collections.abc import Callable
from typing import Any

import torch

from torchtpu import device
from torchtpu.integrations.patching import around
from torchtpu.native import core
from torchtpu.runtime.tpu_host import visible_chips


def _accelerator_class(base: type) -> type:
    class TpuAccelerator(base):
        def setup_device(self, chosen: torch.device) -> None:
            if chosen.type == "tpu":
                device.set_device(chosen)

        def teardown(self) -> None:
            device.empty_cache()

        def get_device_stats(self, _: Any) -> dict[str, Any]:
            return device.memory_stats()

        @staticmethod
        def parse_devices(devices: Any) -> int:
            if str(devices) == "-1":
                return TpuAccelerator.auto_device_count()
            if not str(devices).isdecimal() or int(devices) < 1:
                raise ValueError(
                    f"devices must be a number of chips, but is {devices!r}. To choose which, set "
                    "TPU_VISIBLE_CHIPS."
                )
            return int(devices)

        @staticmethod
        def get_parallel_devices(devices: int) -> list[torch.device]:
            core().raise_device_count(devices)  # Each rank names its own before it joins the job.
            return [torch.device("tpu", index) for index in range(devices)]

        @staticmethod
        def auto_device_count() -> int:
            return max(len(visible_chips()), device.device_count())

        @staticmethod
        def is_available() -> bool:
            return True

        @staticmethod
        def name() -> str:
            return "tpu"

    return TpuAccelerator


def add_accelerator(module: Any) -> None:
    _teach(
        module,
        module._AcceleratorConnector,
        lambda connector: (connector._precision_flag, connector._precision_plugin_flag),
    )
    around(module.DDPStrategy, "determine_ddp_device_ids")(_make_no_cuda_stream)


def add_fabric_accelerator(module: Any) -> None:
    _teach(
        module,
        module._Connector,
        lambda connector: (connector._precision_input, connector._precision_instance),
    )
    ddp = module.STRATEGY_REGISTRY["ddp"]["strategy"]
    around(ddp, "_determine_ddp_device_ids")(_make_no_cuda_stream)


def _make_no_cuda_stream(original: Any, strategy: Any) -> Any:
    return None if strategy.root_device.type == "tpu" else original(strategy)


def _teach(module: Any, connector: Any, asked_precision: Callable[[Any], tuple[str, Any]]) -> None:
    """`asked_precision` gives a connector's name for the precision, and the user's own plugin."""
    ours = _accelerator_class(module.Accelerator)
    # So that `ddp_spawn` can pickle it.
    ours.__module__, ours.__qualname__ = module.__name__, ours.__name__
    setattr(module, ours.__name__, ours)
    choose = connector._choose_auto_accelerator
    connector._choose_auto_accelerator = staticmethod(
        lambda: "tpu" if (name := choose()) == "cpu" else name
    )

    @around(connector, "_set_parallel_devices_and_init_accelerator")
    def _take_the_name(original: Any, self: Any) -> None:
        if self._accelerator_flag == "tpu" and not module.XLAAccelerator.is_available():
            self._accelerator_flag = ours()
        original(self)

    @around(connector, "_choose_strategy")
    def _stay_on_the_device(original: Any, self: Any) -> Any:
        strategy = original(self)
        is_single = isinstance(self.accelerator, ours) and not isinstance(strategy, str)
        return module.SingleDeviceStrategy("tpu") if is_single else strategy

    @around(connector, "_check_and_init_precision")
    def _autocast_there(original: Any, self: Any) -> Any:
        root = getattr(self.strategy, "_root_device", None)
        is_ours = isinstance(self.accelerator, ours) or (root and root.type == "tpu")
        precision, plugin = asked_precision(self)
        if is_ours and precision in ("16-mixed", "bf16-mixed") and plugin is None:
            return module.MixedPrecision(precision, "tpu")
        return original(self)
