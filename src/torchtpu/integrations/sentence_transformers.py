"""sentence-transformers takes the CPU unless it finds one of the devices that it lists."""

from typing import Any

from torchtpu.integrations.patching import everywhere


def choose_the_device(environment: Any) -> None:
    listed = environment.get_device_name

    def get_device_name() -> str:
        return "tpu" if (name := listed()) == "cpu" else name

    everywhere(environment, "get_device_name", get_device_name)
