"""Traces a signature into a plan: reads its views, evaluates the op, and writes back."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.graph import direct_indexing, tpu_limits, views
from torchtpu.graph.interpreter import Interpreter, storage_of
from torchtpu.graph.signature import HostNumber, Signature
from torchtpu.graph.step import Step, Traced
from torchtpu.graph.views import Geometry, abstract
from torchtpu.native.protocol import BufferType, Precision, Record, TensorNumber
from torchtpu.ops.kit import context, number_checks, table
from torchtpu.ops.kit.numerics import cast, is_exact
from torchtpu.ops.kit.trees import leaves, map_leaves
from torchtpu.runtime import client, jax_internals
from torchtpu.runtime.digest import digest
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.runtime.errors import PEER_FAILED, NonFiniteError
from torchtpu.runtime.platform import has_tpu_limits

_START, _RANDOM_STATE = np.dtype(np.int32), [np.dtype(np.int64)] * 2


class Buffers:
    """How a call's tensors come from their buffers and go back, here at their exact shapes."""

    size_count = 0

    def __init__(self, signature: Signature) -> None:
        self.accesses = [tensor.access for tensor in signature.tensors]
        self.description = signature.description

    def begin(self, signature: Signature, sizes: Sequence[Array], effects: context.Effects) -> None:
        """Gets the true sizes of padded dimensions, before anything is read."""
        self._effects = effects

    def read(self, number: int, buffer: Array | None, starts: Sequence[Array]) -> Array:
        return views.read(self.accesses[number], buffer, starts)

    def write(
        self, number: int, buffer: Array | None, starts: Sequence[Array], value: Array
    ) -> tuple[Array, BufferType]:
        access = self.accesses[number]
        new = views.write(access, buffer, starts, value)
        if not (access.is_retyped and self._effects.writes_by_index) or buffer is None:
            return new, access.written_type
        # Even through a view of all of it, such a write changes too little to retype the buffer.
        stored = abstract(access.partly_written_type)
        return views.reinterpret(new, stored.dtype, stored.shape), access.partly_written_type

    def store(self, position: int, geometry: Geometry, value: Array) -> Array:
        """The buffer for a new tensor, at this position among the flattened results."""
        return views.in_memory_order(geometry, value)


def trace(
    signature: Signature, inferred: Any, buffers: Buffers, precision: Precision, check_finite: bool
) -> Record:
    rule, tensors, accesses = signature.rule, signature.tensors, buffers.accesses
    numbers = signature.packing(inferred)
    # One tensor for each storage that has data. Empty views count as blank.
    storages = [*{t.alias: i for i, t in enumerate(tensors) if not accesses[i].is_blank}.values()]
    start_count = sum(access.start_count for access in accesses)
    scalar_types: list[np.dtype] = [_START] * (start_count + buffers.size_count)
    scalar_types += [jax_dtype(number.packed_as) for number in numbers]

    tracer = _Tracer(signature, inferred, buffers, storages, precision, check_finite)
    buffer_types = [accesses[i].stored for i in storages]
    with client.pinned_settings():
        closed = jax.make_jaxpr(tracer.run)(
            [abstract(buffer_type) for buffer_type in buffer_types],
            [jax.ShapeDtypeStruct((), dtype) for dtype in scalar_types + _RANDOM_STATE],
        )
        closed = direct_indexing.applied_to(closed)
        jaxpr, used = jax_internals.without_dead_code(closed.jaxpr)

    host_on_tpu = tpu_limits.reason_to_refuse(jaxpr)
    if host_on_tpu and has_tpu_limits():
        raise table.Unsupported(host_on_tpu)
    effects = tracer.effects
    scalar_types += _RANDOM_STATE if effects.draws else []
    inputs = list(itertools.compress(storages, used))
    positions = {tensors[tensor].alias: position for position, tensor in enumerate(inputs)}
    step = Step(
        name=effects.name or rule.variant.overloadpacket.__name__,
        digest=digest(buffers.description, effects.used_precision and [precision], check_finite),
        traced=functools.partial(Traced, jaxpr, closed.consts),
        input_types=list(itertools.compress(buffer_types, used)),
        output_types=list(tracer.outputs.values()),
        overwritten_inputs=[positions.get(tensor, -1) for tensor in tracer.outputs],
        scalar_types=scalar_types,
        scalars_used=used[len(storages) :][: len(scalar_types)],
        checks=effects.checks,
        draws=effects.draws,
        equation_count=len(jaxpr.eqns),
        is_pointwise=torch.Tag.pointwise in rule.variant.tags,
        start_count=start_count,
        checks_before_writes=tracer.checks_before_writes,
        writes_in_kernel=effects.writes_in_kernel,
        runs_alone=rule.op in table.GRAPHS or bool(host_on_tpu),
        host_on_tpu=host_on_tpu,
        collectives=effects.collectives,
    )
    has_work = bool(tracer.outputs or effects.checks)
    return Record(
        tracer.created,
        tracer.returns,
        step if has_work else None,
        inputs,
        [*tracer.outputs],
        step.output_types,
        numbers,
        functools.partial(number_checks.run, checks) if (checks := effects.number_checks) else None,
    )


class _Tracer:
    """Keeps what one run of the op showed about its results."""

    effects: context.Effects

    def __init__(
        self,
        signature: Signature,
        inferred: Any,
        buffers: Buffers,
        storages: Sequence[int],
        precision: Precision,
        check_finite: bool,
    ) -> None:
        self._signature = signature
        self._inferred = inferred
        self._buffers = buffers
        self._storages = storages
        self._precision = precision
        self._check_finite = check_finite
        self.created: list[Geometry] = []
        self.returns: list[Any] = []
        self.outputs: dict[int, BufferType] = {}
        self.checks_before_writes: dict[int, int] = {}

    def run(self, inputs: Sequence[Array], scalars: Sequence[Array]) -> list[Array]:
        signature, tensors = self._signature, self._signature.tensors
        self.effects = context.Effects(self._precision, seed=scalars[-2], offset=scalars[-1])
        interpreter = Interpreter(self.effects)
        buffers = {tensors[i].alias: array for i, array in zip(self._storages, inputs, strict=True)}
        remaining = iter(scalars)
        starts = [list(itertools.islice(remaining, a.start_count)) for a in self._buffers.accesses]
        sizes = list(itertools.islice(remaining, self._buffers.size_count))
        self._buffers.begin(signature, sizes, self.effects)
        read = []
        for index, tensor in enumerate(tensors):
            read.append(self._buffers.read(index, buffers.get(tensor.alias), starts[index]))
            interpreter.bind(tensor.meta, read[-1])
        for position, (number, array) in enumerate(zip(signature.numbers, remaining, strict=False)):
            read.append(array)
            example: object = number
            if isinstance(number, HostNumber):
                example = interpreter.bind(number.meta, cast(array, jax_dtype(number.meta.dtype)))
            else:
                number.array = array
            interpreter.operands[id(example)] = number_checks.HostOperand(
                position, array, number.example
            )

        results = interpreter.apply(signature.rule, signature.arguments, self._inferred)

        produced = []
        for index, tensor in enumerate(tensors):
            if storage_of(tensor.meta) in interpreter.written:
                produced.append(interpreter.read(tensor.meta))
                buffers[tensor.alias], self.outputs[tensor.alias] = self._buffers.write(
                    index, buffers.get(tensor.alias), starts[index], produced[-1]
                )
                if (
                    count := self.effects.checks_before_writes.get(storage_of(tensor.meta))
                ) is not None:
                    self.checks_before_writes[[*self.outputs].index(tensor.alias)] = count
        numbers = {id(tensor.meta): index for index, tensor in enumerate(tensors)}
        positions = itertools.count()

        def number_of(result: Any) -> Any:
            position = next(positions)
            if not isinstance(result, torch.Tensor):
                return result
            if id(result) in numbers:
                return TensorNumber(numbers[id(result)])
            index = len(tensors) + len(self.created)
            self.created.append(geometry := Geometry.of(torch.empty_like(result)))
            if result.numel():
                produced.append(interpreter.read(result))
                buffers[index] = self._buffers.store(position, geometry, produced[-1])
                self.outputs[index] = BufferType(geometry.dtype, buffers[index].shape)
            return TensorNumber(index)

        returned = len(signature.rule.variant._schema.returns)
        for item in [] if returned == 0 else [results] if returned == 1 else results:
            self.returns.append(
                map_leaves(number_of, list(item) if isinstance(item, tuple) else item)
            )
        if self._check_finite:
            self._add_finite_checks(read, produced)
        if self.effects.collectives:  # The program puts the other ranks' verdicts here.
            self.effects.checks.append(
                context.Check(torch.distributed.DistBackendError, PEER_FAILED)
            )
            self.effects.passed.append(jnp.ones((), bool))
        return [buffers[index] for index in self.outputs] + self.effects.passed

    def _add_finite_checks(self, read: Sequence[Array], produced: Sequence[Array]) -> None:
        """An infinity that was passed in, such as a mask's, is not the op's doing."""
        produced = [array for array in produced if not is_exact(array.dtype)]
        if not produced:
            return
        given: list[Any] = [
            *read,
            *(x for x in leaves(self._signature.arguments) if isinstance(x, float)),
        ]
        had_infinity = jnp.array([jnp.isinf(array).any() for array in given], bool).any()
        name = self._signature.rule.variant.name()
        with context.lowering_of(context.Call(name, (), (), self.effects)):
            for array in produced:
                context.check(~jnp.isnan(array), "the result has a NaN", NonFiniteError)
                is_fine = had_infinity | ~jnp.isinf(array)
                context.check(is_fine, "the result has an Inf", NonFiniteError)
