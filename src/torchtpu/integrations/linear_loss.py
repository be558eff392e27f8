"""`F.linear_cross_entropy` on the device never holds all the logits."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu.device.overriding import are_plain_on_tpu
from torchtpu.integrations.patching import everywhere
from torchtpu.native.own_ops import scores_of_rows

_FORWARD, _BACKWARD = scores_of_rows()
_plain = F.linear_cross_entropy


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> Any:
        log_total, chosen = _FORWARD(*given)
        ctx.save_for_backward(*given, log_total)
        return log_total, chosen

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, weight, bias, target, log_total = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is left to autograd.
            grad = F.linear(x, weight, bias).softmax(1) * grads[0][:, None]
            grad = grad.scatter_add(1, target[:, None], grads[1][:, None]).to(x.dtype)
            return grad @ weight, grad.T @ x, grad.sum(0), None
        trains = ctx.needs_input_grad[1]
        found = _BACKWARD(x, weight, bias, target, log_total, grads, trains)
        return found[0], found[1] if trains else None, found[2], None


@functools.wraps(_plain)
def linear_cross_entropy(input: Any, linear_weight: Any, target: Any, **settings: Any) -> Any:
    if not _suits(input, linear_weight, target, **settings):
        return _plain(input, linear_weight, target, **settings)
    return _loss(input, linear_weight, target, **settings)


def _suits(x: Any, matrix: Any, target: Any, **settings: Any) -> bool:
    """PyTorch reports a bad call, and takes one whose target is as large as the logits."""
    by_class = [settings.get(name) for name in ("linear_bias", "weight")]
    floats = [x, matrix, *(each for each in by_class if each is not None)]
    if not are_plain_on_tpu([*floats, target]):
        return False
    return (
        (x.dim(), matrix.dim(), target.dtype) == (2, 2, torch.int64)
        and (target.shape, matrix.size(1)) == (x.shape[:1], x.size(1))
        and all(each.shape == matrix.shape[:1] for each in floats[2:])
        and all(each.numel() > 0 and each.is_floating_point() for each in floats)
        and (torch.is_autocast_enabled("tpu") or all(each.dtype == x.dtype for each in floats))
        and not (by_class[1] is not None and by_class[1].requires_grad)
        and settings.get("reduction", "mean") in ("mean", "sum", "none")
        and 0 <= settings.get("label_smoothing", 0) <= 1
    )


def _loss(
    x: Tensor,
    matrix: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    is_cast = torch.is_autocast_enabled("tpu") and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype("tpu") if is_cast else x.dtype
    bias = matrix.new_zeros(matrix.size(0)) if linear_bias is None else linear_bias
    x, matrix, bias = x.to(dtype), matrix.to(dtype), bias.to(dtype)
    is_used = target != (-100 if ignore_index is None else ignore_index)
    target = target.where(is_used, 0)
    log_total, chosen = _Scores.apply(x, matrix, bias, target)
    shares = is_used.to(chosen.dtype) * (1 if weight is None else weight[target])
    losses = (log_total - chosen) * shares
    if label_smoothing:
        each = torch.ones_like(bias) if weight is None else weight.to(dtype)
        # The weighted sum of a row's logits is linear in the row.
        summed = x @ (each @ matrix) + each @ bias
        spread = (log_total * each.sum(dtype=chosen.dtype) - summed) / matrix.size(0)
        losses = losses.lerp(spread, label_smoothing)
    losses = losses.where(is_used, 0)
    if reduction != "none":
        losses = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    return losses if is_cast else losses.to(dtype)


everywhere(F, "linear_cross_entropy", linear_cross_entropy)
