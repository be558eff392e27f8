"""Lowers programs for a TPU with JAX alone. Kernels go through Mosaic, but nothing is compiled."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from torchtpu.runtime import client, jax_internals
from torchtpu.runtime.chips import Chip

_posed_chip = contextvars.ContextVar[Chip | None]("posed_chip", default=None)


def mesh_of(chip: Chip, sizes: tuple[int, ...] = (), names: tuple[str, ...] = ()) -> AbstractMesh:
    return AbstractMesh(sizes, names, abstract_device=AbstractDevice(chip.kind, chip.cores, "tpu"))


@contextlib.contextmanager
def posing_as(chip: Chip) -> Iterator[None]:
    """Pallas asks the abstract mesh which chip it is tracing for, but some kernels replace it."""
    with (
        contextlib.ExitStack() as stack,
        jax.sharding.use_abstract_mesh(mesh_of(chip)),
        jax_internals.tpu_info_by_default(chip.kind, chip.cores),
    ):
        stack.callback(_posed_chip.reset, _posed_chip.set(chip))
        yield


def posing_again() -> contextlib.AbstractContextManager[Any]:
    """JAX lowers each equation under the mesh that it was traced with, which may name no chip."""
    if (chip := _posed_chip.get()) and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh_of(chip))
    return contextlib.nullcontext()


def lower(
    chip: Chip,
    function: Callable[..., Any],
    arguments: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int] = (),
) -> tuple[jax.stages.Lowered, Any]:
    """The program, and its jaxpr."""
    with client.pinned_settings(), posing_as(chip):
        traced = jax.jit(function, donate_argnums=donated, keep_unused=True).trace(*arguments)
        return traced.lower(lowering_platforms=("tpu",)), traced.jaxpr.jaxpr
