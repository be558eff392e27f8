"""Traces a signature into a plan: reads its views, evaluates the op, and writes back."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.eager.plan import Plan, TensorNumber
from torchtpu.eager.signature import HostNumber, Signature
from torchtpu.graph import meta, tpu_limits, views
from torchtpu.graph.interpreter import Interpreter, storage_of
from torchtpu.graph.rules import leaves, map_leaves
from torchtpu.graph.step import Step
from torchtpu.graph.views import BufferType, Geometry
from torchtpu.ops import context, table
from torchtpu.ops.numerics import cast, is_exact
from torchtpu.runtime import client, jax_internals
from torchtpu.runtime.digest import digest
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.runtime.errors import NonFiniteError
from torchtpu.runtime.platform import chosen_platform

_START, _RANDOM_STATE = np.dtype(np.int32), [np.dtype(np.int64)] * 2


def trace(signature: Signature, precision: int, check_finite: bool) -> Plan:
    rule = signature.rule
    inferred = meta.infer(rule, rule.arguments(signature.arguments))
    numbers = signature.packing(inferred)
    tensors = signature.tensors
    # One tensor for each storage that has data. Empty views count as blank.
    storages = [*{t.alias: i for i, t in enumerate(tensors) if not t.access.is_blank}.values()]
    scalar_types: list[np.dtype] = [_START] * sum(tensor.access.start_count for tensor in tensors)
    scalar_types += [jax_dtype(number.packed_as) for number in numbers]

    tracer = _Tracer(signature, inferred, storages, precision, check_finite)
    buffer_types = [tensors[i].access.buffer for i in storages]
    with client.pinned_settings():
        closed = jax.make_jaxpr(tracer.run)(
            [buffer_type.abstract() for buffer_type in buffer_types],
            [jax.ShapeDtypeStruct((), dtype) for dtype in scalar_types + _RANDOM_STATE],
        )
        jaxpr, used = jax_internals.without_dead_code(closed.jaxpr)

    host_on_tpu = tpu_limits.reason_to_refuse(jaxpr)
    if host_on_tpu and chosen_platform() == "tpu":
        raise table.Unsupported(host_on_tpu)
    effects = tracer.effects
    scalar_types += _RANDOM_STATE if effects.draws else []
    inputs = list(itertools.compress(storages, used))
    positions = {tensors[tensor].alias: position for position, tensor in enumerate(inputs)}
    step = Step(
        name=effects.name or rule.variant.overloadpacket.__name__,
        digest=digest(signature.description, effects.used_precision and [precision], check_finite),
        jaxpr=jaxpr,
        constants=closed.consts,
        input_types=list(itertools.compress(buffer_types, used)),
        output_types=list(tracer.outputs.values()),
        overwritten_inputs=[positions.get(tensor, -1) for tensor in tracer.outputs],
        scalar_types=scalar_types,
        scalars_used=used[len(storages) :][: len(scalar_types)],
        checks=effects.checks,
        draws=effects.draws,
        runs_alone=rule.op in table.GRAPHS or bool(host_on_tpu),
        host_on_tpu=host_on_tpu,
    )
    has_work = bool(tracer.outputs or effects.checks)
    return Plan(
        tracer.created,
        tracer.returns,
        step if has_work else None,
        inputs,
        [*tracer.outputs],
        numbers,
    )


class _Tracer:
    """Keeps what one run of the op showed about its results."""

    effects: context.Effects

    def __init__(
        self,
        signature: Signature,
        inferred: Any,
        storages: Sequence[int],
        precision: int,
        check_finite: bool,
    ) -> None:
        self._signature = signature
        self._inferred = inferred
        self._storages = storages
        self._precision = precision
        self._check_finite = check_finite
        self.created: list[Geometry] = []
        self.returns: list[Any] = []
        self.outputs: dict[int, BufferType] = {}

    def run(self, inputs: Sequence[Array], scalars: Sequence[Array]) -> list[Array]:
        signature, tensors = self._signature, self._signature.tensors
        self.effects = context.Effects(self._precision, seed=scalars[-2], offset=scalars[-1])
        interpreter = Interpreter(self.effects)
        buffers = {tensors[i].alias: array for i, array in zip(self._storages, inputs, strict=True)}
        remaining = iter(scalars)
        starts = [list(itertools.islice(remaining, t.access.start_count)) for t in tensors]
        read = []
        for tensor, start in zip(tensors, starts, strict=True):
            read.append(views.read(tensor.access, buffers.get(tensor.alias), start))
            interpreter.bind(tensor.meta, read[-1])
        for number, array in zip(signature.numbers, remaining, strict=False):
            read.append(array)
            if isinstance(number, HostNumber):
                interpreter.bind(number.meta, cast(array, jax_dtype(number.meta.dtype)))
            else:
                number.array = array

        results = interpreter.apply(signature.rule, signature.arguments, self._inferred)

        produced = []
        for tensor, start in zip(tensors, starts, strict=True):
            if storage_of(tensor.meta) in interpreter.written:
                produced.append(interpreter.read(tensor.meta))
                old = buffers.get(tensor.alias)
                buffers[tensor.alias] = views.write(tensor.access, old, start, produced[-1])
                self.outputs[tensor.alias] = tensor.access.written_type
        numbers = {id(tensor.meta): index for index, tensor in enumerate(tensors)}

        def number_of(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            if id(result) in numbers:
                return TensorNumber(numbers[id(result)])
            index = len(tensors) + len(self.created)
            self.created.append(geometry := Geometry.of(torch.empty_like(result)))
            if result.numel():
                produced.append(interpreter.read(result))
                buffers[index] = views.in_memory_order(geometry, produced[-1])
                self.outputs[index] = geometry.buffer_type
            return TensorNumber(index)

        count = len(signature.rule.variant._schema.returns)
        for item in [] if count == 0 else [results] if count == 1 else results:
            self.returns.append(
                map_leaves(number_of, list(item) if isinstance(item, tuple) else item)
            )
        if self._check_finite:
            self._add_finite_checks(read, produced)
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
