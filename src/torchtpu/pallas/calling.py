"""Turns a call with tensors and static arguments into a traced kernel and one op."""

import functools
import secrets
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import torch
import torch._dynamo
from jax import Array
from torch.utils._python_dispatch import _disable_current_modes

from torchtpu.pallas import tracing
from torchtpu.pallas.operator import KERNEL, KERNEL_IN_PLACE
from torchtpu.runtime.dtypes import jax_dtype

_CONCRETE = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_CALLERS: weakref.WeakValueDictionary[str, "_Caller"] = weakref.WeakValueDictionary()


def wrap(function: Callable[..., Any], written: Sequence[int], name: str | None = None) -> Any:
    if not callable(function):
        raise TypeError(f"A kernel is a function of JAX arrays, but got {function!r}.")
    unwrapped = function.func if isinstance(function, functools.partial) else function
    name = name or getattr(unwrapped, "__name__", type(function).__name__)
    key = secrets.token_hex(8)
    _CALLERS[key] = caller = _Caller(name, function, tuple(written))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Dynamo guards on the key, so one kernel never gets the graph of another.
        call = _call_in_graph if torch.compiler.is_dynamo_compiling() else _call
        return call(key, args, kwargs)

    kernel.caller = caller  # type: ignore[attr-defined]
    kernel.__code__ = kernel.__code__.replace()  # Dynamo limits the recompiles of each code object.
    kernel.__name__, kernel.__doc__ = name.rpartition(":")[2], function.__doc__
    return kernel


def _call(key: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _CALLERS[key](*args, **kwargs)


_call_in_graph = torch._dynamo.nonstrict_trace(_call)


class _Caller:
    def __init__(self, name: str, function: Callable[..., Any], written: tuple[int, ...]) -> None:
        self._name, self._function, self._written = name, function, written
        # For each signature, the kernel and the structure of its results.
        self._traced: dict[Hashable, tuple[tracing.Kernel, Any]] = {}

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        described = [self._describe(leaf) for leaf in leaves]
        key = structure, *((type(x), repr(x) if isinstance(x, float) else x) for x in described)
        if key not in self._traced:
            with _disable_current_modes():
                self._traced[key] = self._trace(
                    structure, described, [*map(torch.is_tensor, leaves)]
                )
        kernel, results_structure = self._traced[key]
        if self._written:
            results = self._call_in_place(kernel, args, tensors)
        else:  # With no tensor, the op would not know its device.
            results = KERNEL(tensors or [torch.empty(0, device="tpu")], kernel.identity)
        return jax.tree.unflatten(results_structure, results)

    def _describe(self, leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            if (type(leaf) not in _CONCRETE and not isinstance(leaf, Hashable)) or isinstance(
                leaf, Array
            ):
                raise TypeError(
                    f"The kernel {self._name} got a {type(leaf).__name__}, which is not a tensor "
                    "and cannot be static. Pass a tpu tensor, or a hashable value."
                )
            return _CONCRETE.get(type(leaf), lambda value: value)(leaf)
        if leaf.device.type != "tpu":
            raise RuntimeError(
                f"The kernel {self._name} takes tpu tensors, but got one on {leaf.device}. "
                'Move it with .to("tpu").'
            )
        return jax.ShapeDtypeStruct(tuple(map(int, leaf.shape)), jax_dtype(leaf.dtype))

    def _trace(
        self, structure: Any, described: Sequence[Any], are_tensors: Sequence[bool]
    ) -> tuple[tracing.Kernel, Any]:
        found: list[Any] = []
        function = self._function
        pairs = list(zip(described, are_tensors, strict=True))

        def flat(*arrays: Array) -> list[Array]:
            remaining = iter(arrays)
            leaves = [next(remaining) if is_tensor else leaf for leaf, is_tensor in pairs]
            args, kwargs = jax.tree.unflatten(structure, leaves)
            results, results_structure = jax.tree.flatten(function(*args, **kwargs))
            found[:] = [results_structure]
            return results

        kernel = tracing.trace(self._name, flat, [leaf for leaf, is_tensor in pairs if is_tensor])
        return kernel, found[0]

    def _call_in_place(
        self, kernel: tracing.Kernel, args: Sequence[Any], tensors: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        if not all(0 <= i < len(args) and torch.is_tensor(args[i]) for i in self._written):
            raise TypeError(
                f"The kernel {self._name} writes to its arguments {[*self._written]}. "
                "Pass a tensor at each of those positions."
            )
        positions = [sum(map(torch.is_tensor, jax.tree.leaves(args[:i]))) for i in self._written]
        written, expected = [args[i] for i in self._written], [kernel.inputs[p] for p in positions]
        if expected != kernel.outputs[: len(written)]:
            raise TypeError(
                f"The kernel {self._name} must first return the new values of the arguments that "
                f"it writes, which are {expected}, but it returns {kernel.outputs}."
            )
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
        if is_plain and not is_recorded and not any(map(torch._is_functional_tensor, tensors)):
            others = [x for position, x in enumerate(tensors) if position not in positions]
            return [*written, *KERNEL_IN_PLACE(written, others, positions, kernel.identity)]
        before = [x.clone() if position in positions else x for position, x in enumerate(tensors)]
        results = KERNEL(before, kernel.identity)
        return [*map(torch.Tensor.copy_, written, results), *results[len(written) :]]
