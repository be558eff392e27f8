"""`torch.tpu.distributed`, and the layout of ranks on a slice."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from torchtpu.device.modes import EagerMode, get_eager_mode
from torchtpu.device.selection import device_count, init
from torchtpu.native import core

__all__ = ["set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"]

F = TypeVar("F", bound=Callable[..., Any])


def spmd_safe(func: F) -> F:
    """Promise that every rank makes each call of `func`, with the same ops and shapes.

    Its ops and its collectives then become one program.
    """
    if not callable(func):
        raise TypeError(f"spmd_safe takes a function, but got {type(func).__name__}.")

    @functools.wraps(func, updated=())
    def as_one_program(*args: Any, **kwargs: Any) -> Any:
        is_within_another = torch.compiler.is_compiling() or core().is_capturing()
        if is_within_another or core().is_spmd() or get_eager_mode() is EagerMode.DEBUG:
            return func(*args, **kwargs)
        core().set_spmd(True)
        try:
            return func(*args, **kwargs)
        finally:
            core().set_spmd(False)

    return cast(F, as_one_program)


def set_tpu_launch_env(*, nnodes: int | None = None, nproc_per_node: int | None = None) -> None:
    """Fill in the variables that describe a job, before its ranks are started.

    A variable that is set already stays as it is. No chip is claimed.
    """
    from torchtpu.runtime import slices

    hosts = [name for name in os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",") if name]
    if nnodes not in (None, len(hosts) or 1):
        raise ValueError(
            f"set_tpu_launch_env got nnodes={nnodes}, but TPU_WORKER_HOSTNAMES names {len(hosts)} "
            "hosts. List every host of the slice there, with commas between them."
        )
    if nproc_per_node is None:
        nproc_per_node = int(os.environ.get("TORCH_TPU_DEVICES_PER_HOST") or device_count())
    if nproc_per_node < 1:
        raise ValueError(f"nproc_per_node must be at least 1, but is {nproc_per_node}.")
    for name, value in slices.launch_variables(hosts, nproc_per_node).items():
        os.environ.setdefault(name, value)


def topology_aware_mesh(
    mesh_shape: Sequence[int],
    *,
    dcn_mesh_shape: Sequence[int] | None = None,
    allow_split_physical_axes: bool = False,
    contiguous_submeshes: bool = False,
) -> torch.Tensor:
    """The ranks in this shape, such that neighbours in it are on neighbouring chips.

    Put the dimension with the most traffic last, and give the result to `DeviceMesh("tpu", ...)`.
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "The process group must be initialized first: call init_process_group before "
            "topology_aware_mesh."
        )
    if min(mesh_shape, default=0) < 1 or math.prod(mesh_shape) != dist.get_world_size():
        raise ValueError(
            f"mesh_shape must have positive sizes whose product is the world size, "
            f"{dist.get_world_size()}, but it is {(*mesh_shape,)}."
        )
    if dcn_mesh_shape is not None and [*dcn_mesh_shape] != [1] * len(mesh_shape):
        raise ValueError(
            f"A job spans one slice, so dcn_mesh_shape must be None or {(1,) * len(mesh_shape)}."
        )
    from jax.experimental import mesh_utils

    from torchtpu.runtime import client, job

    init()
    devices = joined.devices if (joined := job.current()) else [client.device()]
    placed = mesh_utils.create_device_mesh(
        mesh_shape,
        devices,
        contiguous_submeshes=contiguous_submeshes,
        allow_split_physical_axes=allow_split_physical_axes,
    )
    ranks = {device.id: rank for rank, device in enumerate(devices)}
    return torch.tensor([ranks[each.id] for each in placed.flat], device="cpu").view(*mesh_shape)
