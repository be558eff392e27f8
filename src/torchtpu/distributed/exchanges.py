"""XLA's collectives between the partitions of one program, of which each rank runs one.

JAX offers them only under `shard_map`, which would change every buffer's shape and sharding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

# Sets of partitions, of one size, each of which exchanges among itself.
Groups = tuple[tuple[int, ...], ...]

_BETWEEN_DEVICES = 1

_exchange = Primitive("exchange")
_exchange.def_abstract_eval(lambda x, *, shape, **_: jax.core.ShapedArray(shape, x.dtype))
_partition = Primitive("partition")
_partition.def_abstract_eval(lambda: jax.core.ShapedArray((), np.uint32))


def one_group(count: int) -> Groups:
    return ((*range(count),),)


def all_reduce(x: Array, groups: Groups, combine: Any = stablehlo.add) -> Array:
    return _bind(stablehlo.AllReduceOp, x, x.shape, groups, combine)


def maximum(x: Array, groups: Groups) -> Array:
    return all_reduce(x, groups, stablehlo.maximum)


def summed_rows(x: Array, groups: Groups) -> Array:
    """Member i of a group gets the sum of everyone's row i."""
    return _bind(stablehlo.ReduceScatterOp, x.ravel(), (x.size // len(x),), groups, stablehlo.add)


def stacked(x: Array, groups: Groups) -> Array:
    """It travels with no new axis, since a TPU would pad a single row to a whole tile."""
    rows, count = jnp.atleast_1d(x), len(groups[0])
    joined = _bind(stablehlo.AllGatherOp, rows, (count * len(rows), *rows.shape[1:]), groups)
    return joined.reshape(count, *x.shape)


def swapped_rows(x: Array, groups: Groups) -> Array:
    """Member i of a group gets everyone's row i."""
    return _bind(stablehlo.AllToAllOp, x, x.shape, groups)


def sent(x: Array, pairs: Groups) -> Array:
    """From the first of each pair to the second."""
    return _bind(stablehlo.CollectivePermuteOp, x, x.shape, pairs)


def position(groups: Groups) -> Array:
    """This partition's, within its group."""
    positions = np.argsort(np.ravel(groups)) % len(groups[0])
    return jnp.asarray(positions, np.int32)[_partition.bind()]


def _bind(op: Any, x: Array, shape: tuple[int, ...], groups: Groups, combine: Any = None) -> Array:
    return _exchange.bind(x, op=op, shape=shape, groups=groups, combine=combine)


def _lower(_: Any, x: Any, *, op: Any, shape: Any, groups: Groups, combine: Any) -> Any:
    element = ir.RankedTensorType(x.type).element_type
    result = ir.RankedTensorType.get(shape, element)
    listed = ir.DenseIntElementsAttr.get(np.array(groups, np.int64).data)
    channel = stablehlo.ChannelHandle.get(1, _BETWEEN_DEVICES)
    by_device = {"use_global_device_ids": ir.BoolAttr.get(True)}
    made = {
        stablehlo.AllReduceOp: functools.partial(op, [result], [x], **by_device),
        stablehlo.AllGatherOp: functools.partial(op, [result], [x], 0, **by_device),
        stablehlo.AllToAllOp: functools.partial(op, [x], 0, 0, len(groups[0])),
        stablehlo.CollectivePermuteOp: functools.partial(op, x),
        stablehlo.ReduceScatterOp: functools.partial(op, result, x, 0, **by_device),
    }[op](listed, channel_handle=channel)
    if combine:
        scalar = ir.RankedTensorType.get([], element)
        block = made.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(block):
            stablehlo.return_([combine(*block.arguments)])
    return made.results


mlir.register_lowering(_exchange, _lower)
mlir.register_lowering(_partition, lambda _: [stablehlo.partition_id()])
