"""The ops whose programs most scripts share: those on numbers, token ids and masks.

A program depends on its shapes, so a model's own layers can only be warmed by running it.
"""

import itertools
import operator

import torch

from torchtpu import device as tpu
from torchtpu.planning import known_values

_BUCKETS = (16, 32, 64, 128, 256, 512, 1024)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def run_common_ops() -> None:
    # The host does not know tokens that the device has chosen.
    with tpu.set_eager_mode("strict"), known_values.switched(False):
        for dtype, shape in itertools.product(
            (torch.float32, torch.bfloat16, torch.int64), ((), (1,))
        ):
            _on_numbers(torch.ones(shape, dtype=dtype, device="tpu"))
        for bucket in _BUCKETS:
            ids = torch.ones(1, bucket - 1, dtype=torch.int64).to("tpu")
            _on_tokens(tpu.mark_dynamic(ids, 1))


def _on_numbers(x: torch.Tensor) -> None:
    """What loops do with losses, norms and counters."""
    for function, other in itertools.product(_ARITHMETIC + _COMPARISONS, (x + 0, 2, 0.5)):
        function(x, other)
    x.add_(x + 0).mul_(2).neg().abs().sum()
    x.max(), x.isnan(), x.isinf(), x.clamp(max=1), x.float().sqrt(), x.reciprocal()
    flag = x > 0
    (~flag & (flag | ~flag)).any(), flag.all(), torch.where(flag, x, x + 0)


def _on_tokens(ids: torch.Tensor) -> None:
    """What generation does with a sequence that grows."""
    mask = ids.new_ones(ids.shape)
    torch.arange(ids.shape[1], device="tpu") + 1
    (mask.cumsum(-1) - 1).masked_fill(mask == 0, 0)
    mask.bool().all(), mask.sum(), (ids == 0).any(), ids[:, -1:].clone()
    grown = torch.cat([ids, ids.new_ones(1, 1)], -1)
    torch.cat([grown, ids.new_ones(1, 1)], -1)
