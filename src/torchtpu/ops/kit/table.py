"""The tables that say how each op runs on the device.

An op takes the first of these that applies: a `stepwise` function, a `lowering`, PyTorch's
decomposition of it, the host. In-place and `out=` variants follow their functional op.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

aten = torch.ops.aten

Op = OpOverload | OpOverloadPacket
F = TypeVar("F", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by a lowering to pass a valid call on to the decomposition or the host."""


class BadCall(RuntimeError):
    """The call is wrong, on any device."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadCall(message)


@dataclasses.dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    static: Sequence[str] = ()
    operands: Sequence[str] = ()
    special_values: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    in_range: Sequence[str] = ()
    mutates: Sequence[str] = ()
    layout_of: Sequence[str] = ()
    use_meta: bool = True


@dataclasses.dataclass(frozen=True)
class Stepwise:
    function: Callable[..., Any]
    applies: Callable[..., bool]


LOWERINGS: dict[OpOverload, Lowering] = {}
STEPWISE: dict[OpOverload, Stepwise] = {}
# Functions of tensors that stand for a whole graph. Each is traced into one node.
GRAPHS: dict[OpOverload, Callable[..., Any]] = {}
# For those, from a signature and a request to a plan on padded buffers, or to None.
PLANNERS: dict[OpOverload, Callable[..., Any]] = {}
PRECONDITIONS: defaultdict[OpOverload, list[Callable[..., None]]] = defaultdict(list)


def lowering(*ops: Op, **options: Any) -> Callable[[F], F]:
    """Register a pure function of arrays.

    It gets the schema's positional arguments with their defaults, then the keyword-only ones
    that bear on values; tensors are arrays and dtypes are JAX's. It returns the op's new
    tensors, followed by the new value of each argument that the op writes (None if unchanged).
    Results are cast to the dtypes that the meta kernel gave. It is not called when all of them
    are empty.

    A `Scalar`, or a Python number in a tensor's place, is an operand: it arrives as a 0-d
    array and its value stays out of the cache key. Bools and complex numbers never are.

    static: `Scalar` arguments that are needed as Python numbers.
    operands: `float` and `int` arguments that are operands too.
    special_values: values at which an operand arrives as a Python number.
    in_range: operands that must fit the result's dtype.
    mutates: arguments that the op writes although its schema does not say so.
    layout_of: arguments whose `channels_last` layout the results of the same rank take.
    use_meta: False when the meta kernel is missing or wrong. Results are then contiguous, and
        have the function's dtypes.
    """

    def register(function: F) -> F:
        for op in overloads(ops):
            assert op not in LOWERINGS, f"{op} has two lowerings"
            LOWERINGS[op] = Lowering(function, **options)
        return function

    return register


def stepwise(*ops: Op, when: Callable[..., bool] = lambda *_, **__: True) -> Callable[[F], F]:
    """Register a function of `tpu` tensors, for an op that must read a size or a flag.

    It gets PyTorch's arguments and runs other ops. `when` may look at shapes, dtypes and devices.
    """

    def register(function: F) -> F:
        STEPWISE.update(dict.fromkeys(overloads(ops), Stepwise(function, when)))
        return function

    return register


def precondition(*ops: Op) -> Callable[[F], F]:
    """Register a check that the meta kernel lacks. It gets PyTorch's arguments, as meta tensors."""

    def register(function: F) -> F:
        for op in overloads(ops):
            PRECONDITIONS[op].append(function)
        return function

    return register


def has_kernel(op: OpOverload, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def dispatched_overloads(packet: OpOverloadPacket) -> Iterator[OpOverload]:
    """Leaves out the overloads that only TorchScript knows."""
    for name in packet.overloads():
        if torch._C._dispatch_has_kernel((op := getattr(packet, name)).name()):
            yield op


def overloads(ops: Sequence[Op]) -> Iterator[OpOverload]:
    """A packet stands for its overloads that reach a backend, except the `out=` ones."""
    for entry in ops:
        if isinstance(entry, OpOverload):
            yield entry
            continue
        for op in dispatched_overloads(entry):
            is_out = any(argument.is_out for argument in op._schema.arguments)
            if not is_out and not has_kernel(op, "CompositeImplicitAutograd"):
                yield op
