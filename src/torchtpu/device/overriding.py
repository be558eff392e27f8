"""Replaces an op that PyTorch composes of others, above autograd, for the calls that suit us."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

_library = torch.library.Library("aten", "IMPL")


def are_plain_on_tpu(tensors: Iterable[Any]) -> bool:
    """Our own ops have no rules for subclasses, for `torch.func` or for forward-mode gradients."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    kinds = torch.Tensor, torch.nn.Parameter
    return all(type(x) in kinds and x.device.type == "tpu" for x in tensors)


def override(op: OpOverload, function: Callable[..., Any]) -> None:
    """`function` returns None to leave a call to PyTorch, which then also reports a bad one."""
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # Inference mode skips the first.
        kernel = _kernel(op, function, torch.library.get_kernel(op, key))
        _library.impl(op, kernel, key, with_keyset=True)


def _kernel(op: OpOverload, function: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        tensors = filter(torch.is_tensor, tree_leaves(arguments))
        is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
        if not is_plain and torch.DispatchKey.CompositeImplicitAutograd in op.py_kernels:
            return op.decompose(*arguments)  # It keeps symbolic sizes so.
        is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
        if is_plain and not is_transformed and forward_ad._current_level < 0:
            results = function(*arguments)
            if results is not None:
                return results
        return original.call_boxed(keys, *arguments)

    # After a graph break at the op, Dynamo would trace this and all that it calls.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel
