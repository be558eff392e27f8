"""Every use of a private JAX API.

The public calls cost several times a small launch, and run Python bytecode, where Ctrl-C
could fall between donating a buffer and receiving its replacement.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import partial_eval
from jax._src.lib import _jax, lapack, xla_client


def uploader(host: np.ndarray, device: Any) -> Callable[[], jax.Array]:
    """A call, wholly in C++, that copies the present contents of `host` to the device."""
    return functools.partial(
        xla_client.batched_device_put,
        jax.core.ShapedArray(host.shape, host.dtype),
        _sharding(device),
        [host],
        [device],
        True,  # Committed to the device.
        True,  # Copied, even where the device could alias the host's memory.
        xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        True,  # 64-bit types stay 64-bit.
    )


def result_handler(shape: Sequence[int], dtype: np.dtype, device: Any) -> Any:
    """What turns one of an executable's raw results into a `jax.Array`."""
    aval = jax.core.ShapedArray(tuple(shape), dtype)
    return _jax.array_result_handler(aval, _sharding(device), True, True)


def serialize(executable: Any) -> bytes:
    return bytes(executable.client.serialize_executable(executable))


def deserialize(data: bytes, device: Any) -> Any:
    if b"lapack_" in data:  # JAX finds LAPACK only while lowering, which a loaded program skips.
        lapack._lapack.initialize()
    return device.client.deserialize_executable(data, xla_client.DeviceList((device,)), None)


def hardware_fingerprint(device: Any) -> str:
    """Covers the chip's generation, or the CPU's instruction set."""
    return str(xla_client.get_topology_for_devices([device]).fingerprint())


def without_dead_code(jaxpr: Any) -> tuple[Any, list[bool]]:
    """The pruned open jaxpr, and which of the inputs it still takes."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


@functools.cache
def _sharding(device: Any) -> jax.sharding.Sharding:
    return jax.sharding.SingleDeviceSharding(device)
