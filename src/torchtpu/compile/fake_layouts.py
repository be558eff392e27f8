"""Makes tracing expect the layouts that eager code gives, for the ops where it would not.

PyTorch's fake kernels for these choose a layout by the name of the device.
"""

import contextvars
from typing import Any

import torch
from torch._subclasses import fake_impls
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_OPS = {
    *(aten.convolution.default, aten.convolution_backward.default, aten.normal.Tensor_Tensor),
    *(aten._fft_c2c.default, aten._fft_c2r.default, aten._fft_r2c.default),
    *(aten._linalg_svd.default, aten.native_group_norm.default),
}
_is_asking_pytorch = contextvars.ContextVar("is_asking_pytorch", default=False)


def install() -> None:
    fake_impls.op_implementations_checks.insert(0, (_OPS.__contains__, _as_in_eager_code))


def _as_in_eager_code(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_asking_pytorch.get() or args[0].device.type != "tpu":
        return NotImplemented
    # These import JAX.
    from torchtpu.compile import strides
    from torchtpu.graph import meta
    from torchtpu.graph.rules import join_arguments, rule_for
    from torchtpu.ops.kit.trees import map_leaves

    token = _is_asking_pytorch.set(True)
    try:
        with mode:
            results = op(*args, **kwargs)
    finally:
        _is_asking_pytorch.reset(token)
    with _disable_current_modes():
        examples = tree_map_only((torch.Tensor, torch.SymInt), strides.example_of, (args, kwargs))
        eager = meta.infer(rule_for(op), join_arguments(op, *examples))
    layouts = iter(() if eager is meta.UNKNOWN else tree_leaves(eager))

    def arranged(result: Any) -> Any:
        like = next(layouts, None)
        if result is None:
            return None
        order = range(result.dim()) if like is None else strides.order_of(like)
        with mode:
            options = {"dtype": result.dtype, "device": result.device}
            return torch.empty_permuted(result.shape, [*order], **options)

    return map_leaves(arranged, results)
