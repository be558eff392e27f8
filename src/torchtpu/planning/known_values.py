"""Which calls the host works out itself, when their inputs are a few integers that it knows.

An op is listed only if the CPU gives the same bits as its lowering. So there is no unstable sort
here, and no write by indices that may repeat.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from torchtpu.graph.rules import rule_for
from torchtpu.native import core
from torchtpu.ops.kit.trees import leaves, map_leaves, tensors_in
from torchtpu.planning import validation
from torchtpu.runtime.overrides import Overrides

# The core has the same limit, and looks at the results too. Here it prevents wasted work.
_MOST_ELEMENTS = 4096
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _broadcast(*given: Any) -> int:
    return math.prod(np.broadcast_shapes(*(tensor.shape for tensor in tensors_in(given))))


def _total(*given: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(given))


def _largest(*given: Any) -> int:
    return max(tensor.numel() for tensor in tensors_in(given))


def _indexed(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> int:
    if any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(indices)):
        return x.numel()
    taken = (size for size, index in zip(x.shape, indices, strict=False) if index is not None)
    return _broadcast(indices) * x.numel() // max(math.prod(taken), 1)


def _padded(x: torch.Tensor, pad: Sequence[int], _: int) -> int:
    added = [*map(sum, zip(pad[::2], pad[1::2], strict=True)), *[0] * x.dim()]
    return math.prod(map(sum, zip(reversed(x.shape), added, strict=False)))


_ELEMENTWISE = (
    "abs add bitwise_and bitwise_not bitwise_or bitwise_xor clamp clamp_max clamp_min div eq fill "
    "floor_divide ge gt le logical_and logical_not logical_or logical_xor lt masked_fill maximum "
    "minimum mul ne neg remainder rsub sign sub where zero"
)
_NO_LARGER = (
    "all amax amin any argmax argmin cummax cumprod cumsum equal flip gather isin max min nonzero "
    "prod roll sum tril triu"
)
# For each family, about how many elements its result has.
FAMILIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _broadcast),
    **dict.fromkeys(_NO_LARGER.split(), _largest),
    "arange": lambda start, end, step, *_: (end - start) / step,
    "cat": _total,
    "constant_pad_nd": _padded,
    "index": _indexed,
    "index_select": lambda x, dim, index: index.numel() * x.numel() / x.size(dim),
    "repeat": lambda x, repeats: x.numel() * math.prod(repeats),
    "stack": _total,
}


def applies(op: OpOverload, given: Sequence[Any]) -> bool:
    rule, family = rule_for(op), op.overloadpacket.__name__.removesuffix("_")
    if op.namespace != "aten" or family not in FAMILIES:
        return False
    if rule.is_out and family != "arange":
        return False
    # The CPU's truncating division ends the process when the least integer is divided by -1.
    if family == "div" and not (isinstance(given[-1], str) and given[-1] == "floor"):
        return False
    # `ones` fills with the float 1.0.
    typed = tensors_in(given) if family == "fill" else leaves(given)
    if not all(map(_is_integral, typed)):
        return False
    try:
        validation.check_devices(rule, given)
        elements = FAMILIES[family](*map_leaves(_rounded_up, rule.arguments(given)))
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return False  # A bad call, which the planner will report.
    return bool(elements <= _MOST_ELEMENTS)


def _rounded_up(leaf: Any) -> Any:
    """All the sizes of a bucket must go one way, or a late one would need other programs."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    sizes = [size and 1 << (size - 1).bit_length() for size in leaf.shape]
    return torch.empty(sizes, dtype=leaf.dtype, device="meta")


def _is_integral(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor | torch.dtype):
        return getattr(leaf, "dtype", leaf) in _INTEGERS
    return not isinstance(leaf, float | complex)


switched = Overrides(lambda is_on: core().set_computes_known(is_on), True).block
