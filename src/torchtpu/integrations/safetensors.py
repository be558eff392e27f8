"""safetensors checks a device's name against a list of its own."""

from typing import Any

from torchtpu.integrations.patching import everywhere


class _Moving:
    """A file, or a slice of one of its tensors, that was opened for the CPU."""

    def __init__(self, source: Any, device: Any) -> None:
        self._source, self._device = source, device

    def __enter__(self) -> "_Moving":
        self._source.__enter__()
        return self

    def __exit__(self, *details: Any) -> Any:
        return self._source.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(self._device)

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def load_onto_the_device(safetensors: Any) -> None:
    original = safetensors.safe_open

    class safe_open:
        __doc__ = original.__doc__

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if str(device).partition(":")[0] != "tpu":
                return original(filename, framework, device, **options)
            return _Moving(original(filename, framework, "cpu", **options), device)

    everywhere(safetensors, "safe_open", safe_open)
