"""Runs a score or mask function on the interpreter's tensors, for one score."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torchtpu.graph.interpreter import Interpreter
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import Scalar, cast, is_float
from torchtpu.ops.kit.table import Unsupported, aten

_INDEXING = (operator.getitem, aten.index.Tensor, aten.index)


class Captured(NamedTuple):
    array: Array
    # The true size of each padded dimension, and None for the others.
    sizes: Sequence[Array | None] = ()

    @classmethod
    def of_tensor(cls, array: Array, dims: Sequence[extents.Dim]) -> "Captured":
        return cls(array, [extents.size_of(d) if extents.is_padded(d) else None for d in dims])

    @classmethod
    def of_number(cls, number: Scalar) -> "Captured":
        return cls(jnp.asarray(number))


@dataclasses.dataclass(frozen=True)
class _Part:
    """A captured tensor with its first dimensions indexed. It is read only when it is used."""

    position: int
    indices: tuple[Any, ...] = ()


def _are_scalars(indices: Sequence[Any]) -> bool:
    return all(
        type(i) is int or (torch.is_tensor(i) and not i.dim() and i.dtype != torch.bool)
        for i in indices
    )


class ScalarRun:
    def __init__(self, outer: context.Effects, captured: Sequence[Captured], dtype: Any) -> None:
        self._effects = context.Effects(outer.precision, np.int64(0), np.int64(0))  # type: ignore[arg-type]
        self._interpreter, self._outer = Interpreter(self._effects), outer
        self._captured, self._dtype = captured, dtype
        self.new = self._interpreter.new
        # The captured arrays that need a gradient, which are widened, with their true dtypes.
        self.differentiated: Mapping[int, np.dtype] = {}
        # What was read from those: the tensor, and the array.
        self.leaves: list[tuple[torch.Tensor, Array]] = []

    @property
    def has_checks(self) -> bool:
        return bool(self._effects.passed)

    def is_valid(self) -> Array:
        return jnp.array(self._effects.passed, bool).all()

    def read(self, result: Any) -> Array:
        array = self._interpreter.read(result) if torch.is_tensor(result) else jnp.asarray(result)
        return array.reshape(())

    def call(self, graph: fx.GraphModule, *inputs: torch.Tensor) -> Any:
        parts = map(_Part, range(len(self._captured)))
        result = self._tensor_of(_Evaluator(graph, self).run(*inputs, *parts))
        if self._effects.draws:
            raise Unsupported("it draws random numbers")
        self._outer.used_precision |= self._effects.used_precision
        return result

    def gradients(self, result: Any, inputs: Sequence[torch.Tensor], grad: Array) -> list[Array]:
        found: Sequence[Any] = [None] * len(inputs)
        if torch.is_tensor(result) and result.requires_grad:
            given = self.new(cast(grad, self.read(result).dtype).reshape(result.shape))
            found = self._interpreter.run(
                torch.autograd.grad, result, inputs, given, allow_unused=True
            )
        read = self._interpreter.read
        pairs = zip(found, inputs, strict=True)
        return [jnp.zeros_like(read(x)) if g is None else read(g) for g, x in pairs]

    def apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`function` may be the name of a method."""
        if function in _INDEXING and isinstance(args[0], _Part | torch.Tensor):
            given = args[1] if isinstance(args[1], tuple | list) else [args[1]]
            indices = [*map(self._tensor_of, given)]
            if _are_scalars(indices):
                return self._indexed(args[0], indices)
        if function == "size" and isinstance(args[0], _Part):
            sizes = [self.new(n) if isinstance(n, Array) else n for n in self._sizes(args[0])]
            return sizes[args[1]] if args[1:] else sizes
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._tensor_of)
        if function == "item":  # Dynamo passes a float that varies as a float64 tensor.
            number = self.read(args[0])
            return self.new(cast(number, self._dtype) if is_float(number.dtype) else number)
        if function is torch.tensor:
            constant = torch.tensor(*args, **{**kwargs, "device": "cpu"})
            return self.new(self._interpreter.read(constant))
        function = getattr(torch.Tensor, function) if isinstance(function, str) else function
        return self._interpreter.run(function, *args, **kwargs)

    def _indexed(self, x: Any, indices: Sequence[Any]) -> Any:
        if isinstance(x, _Part):
            return _Part(x.position, (*x.indices, *map(self.read, indices)))
        # Python's indexing would read the value of a 0-d index.
        tensors = [self.new(self.read(index)) for index in indices]
        return self._interpreter.run(aten.index.Tensor, x, tensors)

    def _sizes(self, part: _Part) -> list[Any]:
        array, sizes = self._captured[part.position]
        pairs = zip(array.shape, sizes, strict=True)
        return [length if size is None else size for length, size in pairs][len(part.indices) :]

    def _tensor_of(self, part: Any) -> Any:
        if isinstance(part, torch.device):
            return torch.device("meta")
        if not isinstance(part, _Part):
            return part
        if any(isinstance(size, Array) for size in self._sizes(part)):
            raise Unsupported("it uses the whole of a padded dimension")
        places = []
        for index, size in zip(part.indices, self._sizes(_Part(part.position)), strict=False):
            self._effects.passed.append((index >= -size) & (index < size))
            places.append(cast(jnp.where(index < 0, index + size, index), np.int32))
        read = self._captured[part.position].array.at[(*places,)].get(mode="clip")
        if part.position not in self.differentiated:
            return self.new(read)
        leaf = self.new(cast(lax.stop_gradient(read), self.differentiated[part.position]))
        self.leaves.append((leaf.requires_grad_(), read))
        return leaf


class _Evaluator(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, run: ScalarRun) -> None:
        super().__init__(module)
        self.extra_traceback, self._run = False, run

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._run.apply(target, args, kwargs)

    call_method = call_function
