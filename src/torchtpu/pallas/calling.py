"""Turns a call with tensors and static arguments into a traced kernel and one op."""

import contextlib
import functools
import inspect
import secrets
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import torch
import torch._dynamo
from jax import Array
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._python_dispatch import _disable_current_modes

from torchtpu.pallas import padded, tracing
from torchtpu.pallas.operator import KERNEL, KERNEL_IN_PLACE
from torchtpu.pallas.padding import EXACT, Padding, check_shapes
from torchtpu.runtime.dtypes import jax_dtype

_CONCRETE = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_Kernel = tracing.Kernel | padded.PaddedKernel
_CALLERS: weakref.WeakValueDictionary[str, "_Caller"] = weakref.WeakValueDictionary()


def wrap(
    function: Callable[..., Any],
    written: Sequence[int],
    padding: Padding | None,
    name: str | None = None,
) -> Any:
    if not callable(function):
        raise TypeError(f"A kernel is a function of JAX arrays, but got {function!r}.")
    unwrapped = function.func if isinstance(function, functools.partial) else function
    name = name or getattr(unwrapped, "__name__", type(function).__name__)
    if padding is not None:
        _check_padding(name, function, padding)
    key = secrets.token_hex(8)
    _CALLERS[key] = caller = _Caller(name, function, tuple(written), padding)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Dynamo guards on the key, so one kernel never gets the graph of another.
        call = _call_in_graph if torch.compiler.is_dynamo_compiling() else _call
        return call(key, args, kwargs)

    kernel.caller = caller  # type: ignore[attr-defined]
    kernel.__code__ = kernel.__code__.replace()  # Dynamo limits the recompiles of each code object.
    kernel.__name__, kernel.__doc__ = name.rpartition(":")[2], function.__doc__
    return kernel


def _check_padding(name: str, function: Callable[..., Any], padding: Padding) -> None:
    if not isinstance(padding, Padding):
        raise TypeError(
            f'The kernel {name} got padding={padding!r}. Pass one like Padding("bt_, _ -> bt_").'
        )
    try:
        with contextlib.suppress(ValueError):  # Some callables have no signature.
            inspect.signature(function).bind_partial(
                **{padding.sizes: None} if padding.sizes else {}
            )
    except TypeError:
        raise TypeError(
            f"The kernel {name} has no keyword argument {padding.sizes!r} to get the true sizes. "
            "Add one, or leave `sizes` out of its Padding."
        ) from None


def _call(key: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _CALLERS[key](*args, **kwargs)


_call_in_graph = torch._dynamo.nonstrict_trace(_call)


class _Caller:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        written: tuple[int, ...],
        padding: Padding | None,
    ) -> None:
        self._name, self._function, self._written = name, function, written
        self._padding = padding
        # For each signature, the kernel and the structure of its results.
        self._traced: dict[Hashable, tuple[_Kernel, Any]] = {}

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        if self._padding:
            check_shapes(self._padding, self._name, [x.shape for x in tensors])
        words = iter(self._padding.inputs if self._padding else [EXACT * x.dim() for x in tensors])
        described = [
            self._describe(x, next(words)) if torch.is_tensor(x) else self._static(x)
            for x in leaves
        ]
        key = structure, *((type(x), repr(x) if isinstance(x, float) else x) for x in described)
        if key not in self._traced:
            with _disable_current_modes():
                self._traced[key] = self._trace(structure, leaves, described)
        kernel, results_structure = self._traced[key]
        if self._written:
            results = self._call_in_place(kernel, args, tensors)
        else:  # With no tensor, the op would not know its device.
            results = KERNEL(tensors or [torch.empty(0, device="tpu")], kernel.identity)
        return jax.tree.unflatten(results_structure, results)

    def _static(self, leaf: Any) -> Any:
        if (type(leaf) not in _CONCRETE and not isinstance(leaf, Hashable)) or isinstance(
            leaf, Array
        ):
            raise TypeError(
                f"The kernel {self._name} got a {type(leaf).__name__}, which is not a tensor "
                "and cannot be static. Pass a tpu tensor, or a hashable value."
            )
        return _CONCRETE.get(type(leaf), lambda value: value)(leaf)

    def _describe(self, tensor: torch.Tensor, word: str) -> Hashable:
        """Without the sizes that may be padded, so that Dynamo keeps them symbolic."""
        if tensor.device.type != "tpu":
            raise RuntimeError(
                f"The kernel {self._name} takes tpu tensors, but got one on {tensor.device}. "
                'Move it with .to("tpu").'
            )
        pairs = zip(word, tensor.shape, strict=True)
        return tensor.dtype, *(int(size) if letter == EXACT else None for letter, size in pairs)

    def _trace(
        self, structure: Any, leaves: Sequence[Any], described: Sequence[Any]
    ) -> tuple[_Kernel, Any]:
        found: list[Any] = []
        function, padding = self._function, self._padding
        pairs = list(zip(described, map(torch.is_tensor, leaves), strict=True))

        def flat(*arrays: Array) -> list[Array]:
            remaining = iter(arrays[bool(padding) :])
            leaves = [next(remaining) if is_tensor else leaf for leaf, is_tensor in pairs]
            args, kwargs = jax.tree.unflatten(structure, leaves)
            if padding and padding.sizes:
                kwargs[padding.sizes] = dict(zip(padding.letters, arrays[0], strict=True))
            results, results_structure = jax.tree.flatten(function(*args, **kwargs))
            found[:] = [results_structure]
            return results

        types = [
            jax.ShapeDtypeStruct(tuple(map(optimization_hint, x.shape)), jax_dtype(x.dtype))
            for x in filter(torch.is_tensor, leaves)
        ]
        if padding:
            return padded.trace(self._name, flat, types, padding), found[0]
        return tracing.trace(self._name, flat, types), found[0]

    def _call_in_place(
        self, kernel: _Kernel, args: Sequence[Any], tensors: list[torch.Tensor]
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
        padding = self._padding
        if padding and [padding.inputs[p] for p in positions] != padding.outputs[: len(written)]:
            raise ValueError(
                f"The kernel {self._name} declares Padding({padding.dims!r}), but its first "
                "results replace the arguments that it writes. Give them the same words as those."
            )
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
        if is_plain and not is_recorded and not any(map(torch._is_functional_tensor, tensors)):
            others = [x for position, x in enumerate(tensors) if position not in positions]
            return [*written, *KERNEL_IN_PLACE(written, others, positions, kernel.identity)]
        before = [x.clone() if position in positions else x for position, x in enumerate(tensors)]
        results = KERNEL(before, kernel.identity)
        return [*map(torch.Tensor.copy_, written, results), *results[len(written) :]]
