"""The two ops through which every kernel reaches the recorder, autograd and `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from jax import Array

from torchtpu.graph import transcript
from torchtpu.native import core
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import is_exact
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import Unsupported, lowering, require
from torchtpu.pallas.padded import PaddedKernel
from torchtpu.pallas.padding import EXACT, sizes_by_letter, with_sizes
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


def _run(identity: int, arrays: Sequence[Array], tensors: Sequence[torch.Tensor]) -> list[Array]:
    kernel = KERNELS[identity]
    context.name_step(kernel.name)
    transcript.note_outside_code()  # A saved plan is traced late, when the kernel may be gone.
    if isinstance(kernel, PaddedKernel):
        return kernel(arrays, [*map(context.dims_of, tensors)])
    require(kernel.error is None, str(kernel.error))
    return kernel(*arrays[: len(kernel.inputs)])


def _merged(written: Sequence[Any], others: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    inputs = list(others)
    for position, index in sorted((p, i) for i, p in enumerate(positions)):
        inputs.insert(position, written[index])
    return inputs


@lowering(KERNEL, use_meta=False)
def _lower(arrays: Sequence[Array], identity: int) -> list[Array]:
    return _run(identity, arrays, context.argument(0))


@lowering(KERNEL_IN_PLACE, use_meta=False)
def _lower_in_place(
    written: Sequence[Array], others: Sequence[Array], positions: Sequence[int], identity: int
) -> tuple[list[Array], list[Array]]:
    tensors = _merged(context.argument(0), context.argument(1), positions)
    results = _run(identity, _merged(written, others, positions), tensors)
    context.effects().writes_in_kernel = True
    return results[len(written) :], results[: len(written)]


@padding_rule(KERNEL)
def _pad(form: Form, inputs: Sequence[torch.Tensor], identity: int) -> None:
    kernel = KERNELS[identity]
    if not isinstance(kernel, PaddedKernel):
        raise Unsupported(f"the kernel {kernel.name} declares no Padding")

    def labels(word: str) -> list[str | None]:
        return [None if letter == EXACT else letter for letter in word]

    for tensor, word in zip(inputs, kernel.padding.inputs, strict=True):
        form.label(tensor, labels(word))
    form.compact.update(kernel.padding.letters)
    form.results = [*map(labels, kernel.padding.outputs)]


@padding_rule(KERNEL_IN_PLACE)
def _pad_in_place(form: Form, written: Any, others: Any, positions: Any, identity: int) -> None:
    _pad(form, _merged(written, others, positions), identity)
    form.results = [*form.results[len(written) :], ()]


def _fake(inputs: Sequence[torch.Tensor], identity: int) -> list[torch.Tensor]:
    kernel = KERNELS[identity]
    shapes = [y.shape for y in kernel.outputs]
    if isinstance(kernel, PaddedKernel):
        sizes = sizes_by_letter(kernel.padding.inputs, [x.shape for x in inputs])
        shapes = [
            with_sizes(*pair, sizes) for pair in zip(kernel.padding.outputs, shapes, strict=True)
        ]
    pairs = zip(shapes, kernel.outputs, strict=True)
    return [inputs[0].new_empty(shape, dtype=torch_dtype(y.dtype)) for shape, y in pairs]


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
