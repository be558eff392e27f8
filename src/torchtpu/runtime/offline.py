"""Compiles for a TPU that is not there. The result can be inspected, but not run."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from torchtpu.runtime import compiler, jax_internals, tpu_host, user_options
from torchtpu.runtime.chips import Chip

_WITHOUT_A_CHIP = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    # These only silence warnings.
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


@functools.cache
def devices(chip: Chip, shape: tuple[int, ...] = ()) -> Sequence[Any]:
    """The devices of a slice, by default of one chip."""
    tpu_host.require_libtpu(f"Compiling for {chip.name}")
    shape = shape or (1,) * chip.rank
    per_host = (*(min(size, 2) for size in shape[:2]), 1)
    name = f"{chip.family}:{'x'.join(map(str, shape))}"
    with mock.patch.dict(os.environ, _WITHOUT_A_CHIP):
        return topologies.get_topology_desc(name, "tpu", chips_per_host_bounds=per_host).devices


def compile_function(
    chip: Chip,
    function: Callable[..., Any],
    arguments: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int] = (),
    is_quick: bool = False,
) -> jax.stages.Compiled:
    lowered, options, _ = compiler.lower(function, arguments, donated, devices(chip)[0])
    # Tuning one large float32 matmul for speed takes the compiler half a minute.
    with jax_internals.little_effort() if is_quick else contextlib.nullcontext():
        return lowered.compile(options | dict(user_options.current()))
