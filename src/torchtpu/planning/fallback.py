"""Runs an op with PyTorch's CPU kernel, when the device has no way to."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.graph.rules import rule_for, split_arguments
from torchtpu.graph.signature import written_positions
from torchtpu.native import core
from torchtpu.ops.kit import table
from torchtpu.ops.kit.trees import map_leaves, tensors_in
from torchtpu.planning import validation
from torchtpu.runtime import environment, events
from torchtpu.runtime.notices import warn_once
from torchtpu.runtime.statistics import totals

# PyTorch's hook for copies on a device has no CPU kernel.
_CPU_FORMS: dict[OpOverload, Callable[..., Any]] = {
    table.aten._copy_from.default: lambda source, target, *_: target.copy_(source)
}
# The CPU may accept the call, and would then compute it.
_MOST_ELEMENTS_TRIED = 2**26
# Internal kernels may not check their arguments, and then crash on bad ones.
_TRUSTS_ITS_CALLER = re.compile("::_|native_|backward|forward")


def run_unclaimed(op: OpOverload, given: Sequence[Any]) -> Any:
    """For ops outside the recorder, such as another library's."""
    if not table.has_kernel(op, "CPU"):
        raise NotImplementedError(
            f"{op.name()} has no kernel for tpu, and no CPU kernel to fall back on. "
            "Use an equivalent that is built from PyTorch's own ops."
        )
    validation.check_devices(rule_for(op), given)
    return run_on_host(op, given, reason="it has no lowering")


def announce(op: OpOverload, reason: str) -> None:
    name = op._schema.name
    core().refuse_in_capture(
        f"{name}, which runs on the host since {reason},",
        "Call it outside the captured step, or use another op.",
    )
    if environment.refuses_host_fallback():
        raise NotImplementedError(
            f"{name} would run on the host ({reason}), which TORCH_TPU_HOST_FALLBACK=error "
            "refuses. Unset that variable, or use another op."
        )
    totals.host_fallbacks[name] += 1
    events.note(events.Kind.FALLBACK, name, reason)
    warn_once(name, f"{name} runs on the host, since {reason}. Each call waits for the device.")


def run_on_host(op: OpOverload, given: Sequence[Any], reason: str) -> Any:
    announce(op, reason)
    copies: dict[int, torch.Tensor] = {}

    def to_host(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in copies:
                copies[id(leaf)] = leaf.detach().cpu()
            return copies[id(leaf)]
        return _on_host(leaf)

    on_host = map_leaves(to_host, list(given))
    results = _call_on_host(_CPU_FORMS.get(op, op), op, on_host, lambda: _seed_from_device(given))
    if any(tensor.layout != torch.strided for tensor in tensors_in(results)):
        raise NotImplementedError(
            f"tpu cannot hold the sparse tensors that {op._schema.name} makes. Use COO or dense "
            "ones (.to_sparse(), .to_dense()), or keep this one on the CPU."
        )

    written = tensors_in([given[position] for position in written_positions(rule_for(op))])
    for target in written:
        target.resize_(copies[id(target)].shape).copy_(copies[id(target)])
    originals = {id(copies[id(target)]): target for target in written}

    def to_device(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return originals[id(leaf)] if id(leaf) in originals else leaf.to("tpu")

    return map_leaves(to_device, results)


def error_on_host(op: OpOverload, given: Sequence[Any], unless: Exception) -> Exception | None:
    """The CPU's error for a bad call, if a handler for it would miss the meta kernel's."""
    is_large = sum(tensor.numel() for tensor in tensors_in(given)) > _MOST_ELEMENTS_TRIED
    if is_large or _TRUSTS_ITS_CALLER.search(op.name()):
        return None

    def example(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.device.type == "tpu":
            return torch.zeros_like(leaf, device="cpu")
        return _on_host(leaf)

    try:
        _call_on_host(op, op, map_leaves(example, list(given)), lambda: 0)
    except Exception as error:
        has_no_kernel = isinstance(error, NotImplementedError) and not table.has_kernel(op, "CPU")
        if not has_no_kernel and not isinstance(unless, type(error)):
            return type(error)(str(unless)) if isinstance(unless, table.BadCall) else error
    return None


def _call_on_host(
    kernel: Callable[..., Any], op: OpOverload, arguments: list[Any], seed: Callable[[], int]
) -> Any:
    """Restoring the CPU's generator rewinds other threads' draws, so that is the last resort."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    names = [argument.name for argument in op._schema.arguments]
    if is_random and "generator" in names:
        arguments[names.index("generator")] = torch.Generator().manual_seed(seed())
    args, kwargs = split_arguments(op, arguments)
    if not is_random or "generator" in names:
        return kernel(*args, **kwargs)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed())
        return kernel(*args, **kwargs)


def _on_host(option: Any) -> Any:
    if isinstance(option, torch.Generator):
        return None
    return torch.device("cpu") if isinstance(option, torch.device) else option


def _seed_from_device(given: Sequence[Any]) -> int:
    """So that the device's seeds and generators govern a random op wherever it runs."""
    generator = next((leaf for leaf in given if isinstance(leaf, torch.Generator)), None)
    return int(torch.randint(2**62, (), generator=generator, device="tpu"))
