"""Puts the loops in the place of Transformers' forms. They import JAX, so that waits for a call."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu.device.overriding import are_plain_on_tpu
from torchtpu.integrations.patching import around


def loop_on_the_device(modeling: Any) -> None:
    """Each model's file has a copy of the recurrence that it uses."""
    ours: dict[str, Callable[..., Any]] = {
        "torch_chunk_gated_delta_rule": _delta_rule,
        "torch_recurrent_gated_delta_rule": _delta_rule_by_token,
        "mamba_selective_scan": _mamba,
        "mamba2_chunk_scan": _mamba2,
    }
    for name in ours.keys() & vars(modeling).keys():
        _replace(modeling, name, ours[name])


def _replace(modeling: Any, name: str, ours: Callable[..., Any]) -> None:
    @around(modeling, name)
    def _(original: Any, *args: Any, **options: Any) -> Any:
        tensors = [x for x in (*args, *options.values()) if isinstance(x, Tensor)]
        is_packed = any(options.get(name) is not None for name in ("cu_seqlens", "seq_idx"))
        is_plain = are_plain_on_tpu(tensors) and not torch.compiler.is_exporting()
        suits = is_plain and not is_packed and all(x.numel() for x in tensors)
        return (ours if suits else original)(*args, **options)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    from torchtpu.integrations.recurrent import loops

    if initial_state is None:
        shape = value.size(0), value.size(2), key.size(3), value.size(3)
        initial_state = value.new_zeros(shape, dtype=torch.float32)
    given = query, key, value, g, beta, initial_state
    rule = loops.gated_delta_steps if chunk_size == 1 else loops.gated_delta_rule
    output, state = rule(*given, bool(use_qk_l2norm_in_kernel))
    return output, state if output_final_state else None


def _delta_rule_by_token(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *rest: Any, **options: Any
) -> Any:
    """The same arguments, but for the size of a chunk."""
    return _delta_rule(query, key, value, g, beta, 1, *rest, **options)


def _mamba(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    from torchtpu.integrations.recurrent.loops import selective_scan

    steps = _steps(dt.mT, delta_bias, delta_softplus)
    output, state = selective_scan(x.mT, steps, A, B.mT, C.mT)
    output = output.mT if D is None else output.mT + x * D[:, None]
    output = output if z is None else output * F.silu(z)
    return (output, state) if return_last_state else output


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    from torchtpu.integrations.recurrent.loops import chunked_scan

    if initial_states is None:
        initial_states = x.new_zeros(x.size(0), *x.shape[2:], B.size(3), dtype=torch.float32)
    steps = _steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    output, state = chunked_scan(x, steps, A, B, C, initial_states)
    output = output if D is None else output + D[:, None] * x.float()
    return (output, state) if return_final_states else output


def _steps(dt: Tensor, bias: Tensor | None, takes_softplus: bool) -> Tensor:
    """How much time passes at each token. The loops' padding then has none."""
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if takes_softplus else dt
