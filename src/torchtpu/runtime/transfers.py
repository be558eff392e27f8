"""Moves whole buffers between the host and the device."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torchtpu.runtime import client, jax_internals
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.runtime.errors import explain
from torchtpu.runtime.platform import is_plain_cpu


def upload(data: memoryview, dtype: torch.dtype, shape: Sequence[int]) -> jax.Array:
    host = np.frombuffer(data, jax_dtype(dtype)).reshape(shape)
    try:
        return jax_internals.uploader(host, client.device())()
    except jax.errors.JaxRuntimeError as error:
        raise explain(error) from None


@functools.cache
def true() -> jax.Array:
    """The flag that a program gets when no check is in doubt."""
    return upload(memoryview(b"\1"), torch.bool, [])


class _Transfer(NamedTuple):
    """An array keeps its host copy, so this one shares the buffer and is dropped afterwards."""

    array: Any

    def is_ready(self) -> bool:
        return self.array.is_ready()


def begin_download(buffer: Any) -> Any:
    if is_plain_cpu() or not isinstance(buffer, jax.Array):
        return buffer
    array = jax.make_array_from_single_device_arrays(buffer.shape, buffer.sharding, [buffer])
    array.copy_to_host_async()
    return _Transfer(array)


def download(buffer: Any) -> np.ndarray:
    """The buffer's bytes. They may alias the device's memory."""
    try:
        source = begin_download(buffer)
        array = source.array if isinstance(source, _Transfer) else source
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    except jax.errors.JaxRuntimeError as error:
        raise explain(error) from None
