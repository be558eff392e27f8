"""A quantized matrix, which stands for a weight in `F.linear` and `F.grouped_mm`."""

import dataclasses
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu.native.own_ops import packed_matmul

_PRODUCT = packed_matmul()
_REMEDY = "Load the model with dequantize=True."


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """`ops/packed_matmul.py` describes the fields. Experts have a first dimension of groups."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    encoding: str
    block: tuple[int, int]
    inputs: int
    # That of the weight which it stands for.
    dtype: torch.dtype
    # Whether that weight is [inputs, outputs].
    is_transposed: bool = False

    # Transformers would draw new values for it.
    _is_hf_initialized = True

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def shape(self) -> torch.Size:
        *groups, outputs, _ = self.codes.shape
        return torch.Size([*groups, *(outputs, self.inputs)[:: -1 if self.is_transposed else 1]])

    @property
    def data(self) -> NoReturn:
        raise AttributeError(f"A quantized weight cannot be written, as a merge does. {_REMEDY}")

    def transpose(self, *dims: int) -> "Packed":
        rank = self.codes.dim()
        if sorted(dim % rank for dim in dims) != [rank - 2, rank - 1]:
            raise NotImplementedError(f"Quantized experts cannot be mixed. {_REMEDY}")
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self.product(x.reshape(-1, x.size(-1)), None, self.is_transposed)
        product = product.unflatten(0, x.shape[:-1]) if x.dim() > 1 else product[0]
        return product if bias is None else product + bias.to(product.dtype)

    def product(self, x: Tensor, ends: Tensor | None = None, is_gradient: bool = False) -> Tensor:
        if self.device.type != "tpu":
            raise RuntimeError(
                f"These quantized weights run only on tpu, but are on {self.device}. Move them "
                "back, or load the model again for that device."
            )
        if torch.is_autocast_enabled("tpu") and not is_gradient:
            x = x.to(torch.get_autocast_dtype("tpu"))
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, ends, self, is_gradient)
        form = self.encoding, self.block, (self.codes.size(-2), self.inputs), is_gradient
        return _PRODUCT(x, ends, self.codes, self.scales, self.zeros, *form)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        options = {name: value for name, value in (kwargs or {}).items() if value is not None}
        if function is F.linear:
            return args[1].linear(args[0], *args[2:], **options)
        if function in (F.grouped_mm, torch._grouped_mm) and options.keys() == {"offs"}:
            return args[1].product(args[0], options["offs"], not args[1].is_transposed)
        raise NotImplementedError(
            f"This call of {function.__name__} cannot take a quantized weight. {_REMEDY}"
        )


class _Product(torch.autograd.Function):
    """The matrix is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Any, matrix: Packed, is_gradient: bool) -> Tensor:
        ctx.matrix, ctx.is_gradient = matrix, is_gradient
        ctx.save_for_backward(ends)
        return matrix.product(x, ends, is_gradient)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.matrix.product(grad, *ctx.saved_tensors, not ctx.is_gradient), None, None, None
