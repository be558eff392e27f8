"""What a lowering may ask about the call it is lowering, beyond its arguments."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from torchtpu.native.protocol import Precision
from torchtpu.ops.kit import extents, number_checks
from torchtpu.ops.kit.extents import Dim
from torchtpu.ops.kit.number_checks import HostOperand, NumberCheck
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.runtime.errors import DeviceIndexError

OFFSET_PER_DRAW = 4


@dataclasses.dataclass(frozen=True)
class Check:
    error: type[Exception]
    message: str


@dataclasses.dataclass
class Effects:
    """What the lowerings of one node used and produced besides tensors."""

    precision: Precision
    seed: Array
    offset: Array
    used_precision: bool = False
    name: str | None = None
    draws: int = 0
    checks: list[Check] = dataclasses.field(default_factory=list)
    passed: list[Array] = dataclasses.field(default_factory=list)
    # In a graph, by the storage of each input that it writes: how many checks came before.
    checks_before_writes: dict[int, int] = dataclasses.field(default_factory=dict)
    writes_in_kernel: bool = False
    writes_by_index: bool = False
    collectives: list[tuple[str, tuple[int, ...]]] = dataclasses.field(default_factory=list)
    number_checks: list[NumberCheck] = dataclasses.field(default_factory=list)
    # Where the arrays are padded: each argument's dimensions, by its meta tensor's id, and those
    # that the op's padding rule says it works over.
    is_padded: bool = False
    dims: Mapping[int, Sequence[Dim]] = dataclasses.field(default_factory=dict)
    work_dims: Sequence[Dim] | None = None

    def next_random_state(self) -> tuple[Array, Array]:
        return self.seed, self.offset + OFFSET_PER_DRAW * self.draws


@dataclasses.dataclass(frozen=True)
class Call:
    """One op on meta tensors. `results` is flat, with the arguments it writes at the end."""

    name: str
    arguments: Sequence[Any]
    results: Sequence[Any]
    effects: Effects
    # The meta tensor behind each array argument, by the array's id.
    tensors: Mapping[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    # The arguments as the lowering gets them, but with a `HostOperand` for each operand.
    values: Sequence[Any] = ()


_current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


@contextlib.contextmanager
def lowering_of(call: Call) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


def element(index: int) -> contextlib.AbstractContextManager[None]:
    """Narrow a call on tensor lists to the call on their items at `index`."""
    call = _current.get()
    arguments, values = (
        [item[index] if isinstance(item, list) else item for item in items]
        for items in (call.arguments, call.values)
    )
    return lowering_of(Call(call.name, arguments, [call.results[index]], call.effects, {}, values))


def argument(index: int) -> Any:
    """The meta tensor or number that the op was given, for a lowering that needs its strides."""
    return _current.get().arguments[index]


def note_write_by_index() -> None:
    _current.get().effects.writes_by_index = True


def is_transposed(matrix: Array) -> bool:
    """Whether an argument is stored with its last two dimensions swapped."""
    tensor = _current.get().tensors.get(id(matrix))
    return tensor is not None and tensor.dim() >= 2 and tensor.stride(-2) < tensor.stride(-1)


def result_dtype(index: int = 0) -> np.dtype:
    return jax_dtype(_current.get().results[index].dtype)


def result_shape(index: int = 0) -> tuple[int, ...]:
    return tuple(_current.get().results[index].shape)


def promoted_dtype(count: int = 2) -> np.dtype:
    """The common dtype of the first `count` arguments, by PyTorch's rules."""
    arguments = _current.get().arguments[:count]
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    return jax_dtype(elementwise_dtypes(*arguments, type_promotion_kind=kind)[1])


def effects() -> Effects:
    """For a lowering that runs an interpreter of its own."""
    return _current.get().effects


def is_padded() -> bool:
    return _current.get().effects.is_padded


def dims_of(tensor: torch.Tensor) -> Sequence[Dim]:
    """Of one of the op's arguments."""
    return _current.get().effects.dims.get(id(tensor)) or [*map(extents.exact, tensor.shape)]


def dims_of_array(x: Array) -> Sequence[Dim]:
    """The same, for an argument as the lowering gets it."""
    tensor = _current.get().tensors.get(id(x))
    return [*map(extents.exact, x.shape)] if tensor is None else dims_of(tensor)


def true_size(x: Array, axis: int) -> Any:
    """Of an argument. It is an array where the dimension is padded."""
    return extents.size_of(dims_of_array(x)[axis])


def work_dims(shape: Sequence[int]) -> Sequence[Dim]:
    """The dimensions of an array that the op works over, or that broadcasts to such a one."""
    dims = _current.get().effects.work_dims
    if dims is None:
        return [*map(extents.exact, shape)]
    pairs = zip(dims[len(dims) - len(shape) :], shape, strict=True)
    dims = [
        dim if size > 1 and extents.is_padded(dim) else extents.exact(size) for dim, size in pairs
    ]
    assert [*map(extents.length_of, dims)] == [*shape], "the op does not work over this shape"
    return dims


def count(x: Array, axes: Iterable[int]) -> Any:
    """How many real elements lie along `axes`, for lowerings that compute with that number."""
    dims = work_dims(x.shape)
    return math.prod(extents.size_of(dims[axis]) for axis in axes)


def zero_padded(x: Array) -> Array:
    return extents.masked(x, work_dims(x.shape), 0)


def precision(dtype: np.dtype) -> lax.Precision:
    """How precisely the matrix unit multiplies operands of this dtype."""
    if dtype == np.float16:  # Its 11 bits do not fit the 8 of one bfloat16 pass.
        return lax.Precision.HIGH
    if dtype not in (np.float32, np.complex64):
        return lax.Precision.HIGHEST if np.dtype(dtype).itemsize > 2 else lax.Precision.DEFAULT
    effects = _current.get().effects
    effects.used_precision = True
    return lax.Precision[effects.precision.name]


def name_step(name: str) -> None:
    """What errors and reports call this node, in place of its op."""
    _current.get().effects.name = name


def random_state() -> tuple[Array, Array]:
    """The generator's seed and the offset of a new draw, both int64."""
    effects = _current.get().effects
    state = effects.next_random_state()
    effects.draws += 1
    return state


def key_at(seed: Array, offset: Array) -> Array:
    def words(number: Array) -> list[Array]:
        return [part.astype(jnp.uint32) for part in (number, number >> 32)]

    key = jax.random.wrap_key_data(jnp.stack(words(seed)), impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, words(offset), key)


def random_key() -> Array:
    return key_at(*random_state())


def check(passed: Array, message: str, error: type[Exception] = DeviceIndexError) -> Array:
    """Raise `error` at the next host read unless all of `passed` is true. Returns whether it is."""
    call = _current.get()
    if call.effects.work_dims is not None:
        passed = extents.masked(jnp.asarray(passed), work_dims(jnp.shape(passed)), True)
    call.effects.checks.append(Check(error, f"{call.name}: {message}"))
    call.effects.passed.append(jnp.all(passed))
    return call.effects.passed[-1]


def check_arguments(accepts: Callable[..., Any], message: str, *positions: int) -> None:
    """Raise unless `accepts` holds for the op's arguments at these positions.

    It gets Python numbers, at the op and in every call. Only if one of the arguments is a tensor
    on the device does it get arrays, and the error then comes as for `check`.
    """
    call = _current.get()
    values = [call.values[position] for position in positions]
    if any(isinstance(value, Array) for value in values):
        arrays = (value.array if isinstance(value, HostOperand) else value for value in values)
        check(accepts(*arrays), message, RuntimeError)
        return
    on_host = NumberCheck.of(accepts, values, f"{call.name}: {message}")
    if any(isinstance(value, HostOperand) for value in values):
        call.effects.number_checks.append(on_host)
    else:
        number_checks.run([on_host], ())
