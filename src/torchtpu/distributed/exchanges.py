"""XLA's collectives between replicas of one program.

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

# Sets of replicas, of one size, each of which exchanges among itself.
Groups = tuple[tuple[int, ...], ...]

_exchange = Primitive("exchange")
_exchange.def_abstract_eval(lambda x, *, shape, **_: jax.core.ShapedArray(shape, x.dtype))
_replica = Primitive("replica")
_replica.def_abstract_eval(lambda: jax.core.ShapedArray((), np.uint32))


def one_group(count: int) -> Groups:
    return ((*range(count),),)


def all_reduce(x: Array, groups: Groups, combine: Any = stablehlo.add) -> Array:
    return _bind(stablehlo.AllReduceOp, x, x.shape, groups, combine)


def maximum(x: Array, groups: Groups) -> Array:
    return all_reduce(x, groups, stablehlo.maximum)


def summed_rows(x: Array, groups: Groups) -> Array:
    """Replica i of a group gets the sum of everyone's row i."""
    return _bind(stablehlo.ReduceScatterOp, x, (1, *x.shape[1:]), groups, stablehlo.add)[0]


def stacked(x: Array, groups: Groups) -> Array:
    return _bind(stablehlo.AllGatherOp, x[None], (len(groups[0]), *x.shape), groups)


def swapped_rows(x: Array, groups: Groups) -> Array:
    """Replica i of a group gets everyone's row i."""
    return _bind(stablehlo.AllToAllOp, x, x.shape, groups)


def sent(x: Array, pairs: Groups) -> Array:
    """From the first of each pair to the second."""
    return _bind(stablehlo.CollectivePermuteOp, x, x.shape, pairs)


def position(groups: Groups) -> Array:
    """This replica's, within its group."""
    positions = np.argsort(np.ravel(groups)) % len(groups[0])
    return jnp.asarray(positions, np.int32)[_replica.bind()]


def _bind(op: Any, x: Array, shape: tuple[int, ...], groups: Groups, combine: Any = None) -> Array:
    return _exchange.bind(x, op=op, shape=shape, groups=groups, combine=combine)


def _lower(_: Any, x: Any, *, op: Any, shape: Any, groups: Groups, combine: Any) -> Any:
    element = ir.RankedTensorType(x.type).element_type
    result = ir.RankedTensorType.get(shape, element)
    listed = ir.DenseIntElementsAttr.get(np.array(groups, np.int64).data)
    made = {
        stablehlo.AllReduceOp: functools.partial(op, [result], [x]),
        stablehlo.AllGatherOp: functools.partial(op, [result], [x], 0),
        stablehlo.AllToAllOp: functools.partial(op, [x], 0, 0, len(groups[0])),
        stablehlo.CollectivePermuteOp: functools.partial(op, x),
        stablehlo.ReduceScatterOp: functools.partial(op, result, x, 0),
    }[op](listed)
    if combine:
        scalar = ir.RankedTensorType.get([], element)
        block = made.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(block):
            stablehlo.return_([combine(*block.arguments)])
    return made.results


mlir.register_lowering(_exchange, _lower)
mlir.register_lowering(_replica, lambda _: [stablehlo.replica_id()])
