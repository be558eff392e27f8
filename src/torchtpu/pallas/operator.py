"""The two ops through which every kernel reaches the recorder, autograd and `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from jax import Array

from torchtpu.native import core
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import is_exact
from torchtpu.ops.kit.table import lowering, require
from torchtpu.pallas.tracing import KERNELS
from torchtpu.runtime.dtypes import torch_dtype

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define("kernel(Tensor[] inputs, int identity) -> Tensor[]")
# `positions` are those of `written` among the kernel's inputs. Its first results replace them.
_library.define(
    "kernel_in_place(Tensor(a!)[] written, Tensor[] others, int[] positions, int identity) "
    "-> Tensor[]"
)
_library.impl("kernel_in_place", torch.library.fallthrough_kernel, "Autograd")
core().claim("torchtpu", ["kernel", "kernel_in_place"])
KERNEL = torch.ops.torchtpu.kernel.default
KERNEL_IN_PLACE = torch.ops.torchtpu.kernel_in_place.default


@lowering(KERNEL, use_meta=False)
def _lower(arrays: Sequence[Array], identity: int) -> list[Array]:
    kernel = KERNELS[identity]
    require(kernel.error is None, str(kernel.error))
    context.name_step(kernel.name)
    return kernel(*arrays[: len(kernel.inputs)])


@lowering(KERNEL_IN_PLACE, use_meta=False)
def _lower_in_place(
    written: Sequence[Array], others: Sequence[Array], positions: Sequence[int], identity: int
) -> tuple[list[Array], list[Array]]:
    arrays = list(others)
    for position, index in sorted((p, i) for i, p in enumerate(positions)):
        arrays.insert(position, written[index])
    results = _lower(arrays, identity)
    context.effects().writes_in_kernel = True
    return results[len(written) :], results[: len(written)]


def _fake(inputs: Sequence[torch.Tensor], identity: int) -> list[torch.Tensor]:
    types = KERNELS[identity].outputs
    return [inputs[0].new_empty(y.shape, dtype=torch_dtype(y.dtype)) for y in types]


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    tensors, identity = inputs
    ctx.kernel = KERNELS[identity]
    ctx.wanted = tuple(position for position, x in enumerate(tensors) if x.requires_grad)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: Sequence[torch.Tensor]) -> tuple[list[Any], None]:
    inputs = ctx.saved_tensors
    grads = [g for g, y in zip(grads, ctx.kernel.outputs, strict=True) if not is_exact(y.dtype)]
    results = KERNEL([*inputs, *grads], ctx.kernel.gradient(ctx.wanted).identity)
    found = dict(zip(ctx.wanted, results, strict=True))
    return [found.get(position) for position in range(len(inputs))], None


torch.library.register_fake(KERNEL, _fake, lib=_library)
torch.library.register_autograd(KERNEL, _backward, setup_context=_remember, lib=_library)
