"""`torch.tpu.ops`: the ops that scripts for Google's torch-tpu call, made of PyTorch's own."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "optimization_barrier",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "splash_sdpa",
]

_Ints = _Sequence[int]
_SPLASH_TUNING = (
    "block_",
    "use_fused_bwd_kernel",
    "use_vmap_bwd",
    "q_layout",
    "k_layout",
    "v_layout",
)


def _pool_and_gradient(rank: int) -> tuple[_Any, _Any]:
    pool = getattr(F, f"max_pool{rank}d")

    def forward(
        input: Tensor,
        kernel_size: _Ints,
        stride: _Ints,
        padding: _Ints,
        dilation: _Ints,
        ceil_mode: bool,
    ) -> Tensor:
        """As in `torch.nn.functional`."""
        return pool(input, kernel_size, stride, padding, dilation, ceil_mode)

    def backward(
        grad_output: Tensor,
        input: Tensor,
        kernel_size: _Ints,
        stride: _Ints,
        padding: _Ints,
        dilation: _Ints,
        ceil_mode: bool,
    ) -> Tensor:
        """The gradient of `input`, in which the maxima are found again."""
        window = kernel_size, stride or kernel_size, padding, dilation
        if rank == 1:
            flat = ([unit, *sizes] for unit, sizes in zip((1, 1, 0, 1), window, strict=True))
            images = grad_output.unsqueeze(-2), input.unsqueeze(-2)
            return max_pool2d_backward(*images, *flat, ceil_mode).squeeze(-2)
        _, positions = pool(input, *window, ceil_mode, return_indices=True)
        scatter = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices_backward")
        return scatter(grad_output, input, *window, ceil_mode, positions)

    forward.__name__ = forward.__qualname__ = f"max_pool{rank}d"
    backward.__name__ = backward.__qualname__ = f"max_pool{rank}d_backward"
    return forward, backward


max_pool1d, max_pool1d_backward = _pool_and_gradient(1)
max_pool2d, max_pool2d_backward = _pool_and_gradient(2)
max_pool3d, max_pool3d_backward = _pool_and_gradient(3)


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | None = None,
    enable_gqa: bool = False,
    **tuning: _Any,
) -> Tensor:
    """Attention on [batch, heads, tokens, width]. With a window, a query sees its own position
    and that many before it. Block sizes and layouts are accepted, but we choose our own."""
    for name in tuning:
        if not name.startswith(_SPLASH_TUNING):
            raise TypeError(
                f"splash_sdpa has no argument {name!r}. For other masks, use flex_attention."
            )
    if local_window_size is None:
        options: dict[str, _Any] = {
            "scale": scale,
            "is_causal": is_causal,
            "enable_gqa": enable_gqa,
        }
        return F.scaled_dot_product_attention(q, k, v, **options)
    if local_window_size < 0 or q.size(-2) != k.size(-2):
        raise ValueError(
            "splash_sdpa needs a window of 0 or more, over as many keys as queries, but got "
            f"{local_window_size}, {k.size(-2)} keys and {q.size(-2)} queries."
        )
    arrays = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    window = {"scale": scale, "window_size_left": local_window_size, "window_size_right": 0}
    lengths = None, None, q.size(2), k.size(2)
    results = torch.ops.aten._flash_attention_forward(
        *arrays, *lengths, 0.0, False, False, **window
    )
    return results[0].transpose(1, 2)


def ragged_dot(
    lhs: Tensor, rhs: Tensor, group_sizes: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Each run of `group_sizes` rows of `lhs`, times its own matrix of the stack `rhs`."""
    product = torch._grouped_mm(lhs, rhs, _ends("ragged_dot", lhs, rhs, 3, group_sizes))
    return product if out is None else out.resize_as_(product).copy_(product)


def ragged_dot_weight_grad(lhs: Tensor, grad_output: Tensor, group_sizes: Tensor) -> Tensor:
    """The gradient of the `rhs` of `ragged_dot`."""
    ends = _ends("ragged_dot_weight_grad", lhs, grad_output, 2, group_sizes)
    return torch._grouped_mm(lhs.t(), grad_output, ends)


def _ends(name: str, lhs: Tensor, other: Tensor, rank: int, sizes: Tensor) -> Tensor:
    if (lhs.dim(), other.dim(), sizes.dim()) != (2, rank, 1) or sizes.is_floating_point():
        raise ValueError(
            f"{name} takes tensors of 2 and {rank} dimensions and a vector of integers, but got "
            f"{[*lhs.shape]}, {[*other.shape]} and {[*sizes.shape]} of {sizes.dtype}."
        )
    return sizes.to(lhs.device).cumsum(0, dtype=torch.int32)


def optimization_barrier(inputs: _Sequence[Tensor]) -> list[Tensor]:
    """Copies of the tensors. XLA moves no work across them, and merges none."""
    if isinstance(inputs, Tensor) or not all(x.device.type == "tpu" for x in inputs):
        raise TypeError("optimization_barrier takes a list of tpu tensors, as in [x] or [x, y].")
    return torch.ops.torchtpu.optimization_barrier(list(inputs)) if inputs else []
