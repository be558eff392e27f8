"""A collective as an op, which becomes part of the same program as the ops around it."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from torchtpu.compile.collectives import OP
from torchtpu.distributed.exchanges import Groups, one_group
from torchtpu.distributed.launches import Ranks
from torchtpu.distributed.payloads import Payload
from torchtpu.graph.executable import Executable
from torchtpu.graph.guarding import Share
from torchtpu.graph.program import Interface, Program
from torchtpu.ops.kit import context
from torchtpu.ops.kit.table import lowering

PRIMITIVE = Primitive("collective")
PRIMITIVE.def_abstract_eval(
    lambda x, *, payload, ranks: jax.core.ShapedArray(payload.result_shape, x.dtype)
)

_layout: contextvars.ContextVar[Mapping[Ranks, Groups]] = contextvars.ContextVar("layout")


class Call(NamedTuple):
    """What a step keeps of each of its collectives."""

    text: str
    ranks: Ranks

    def executable_for(self, program: Program, interface: Interface) -> Executable:
        from torchtpu.distributed import joint  # It imports this module.

        return joint.executable_for(program, interface)


@contextlib.contextmanager
def laid_out(layout: Mapping[Ranks, Groups]) -> Iterator[None]:
    """While lowering: for each group that this rank names, every partition's counterpart of it."""
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


@lowering(OP, use_meta=False)
def _collective(
    x: Array, result_shape: Sequence[int], kind: str, option: str, ranks: Sequence[int]
) -> Array:
    chosen = int(option) if option.isdecimal() else option
    payload = Payload(kind, chosen, x.dtype, x.shape, (*result_shape,))
    context.effects().collectives.append(Call(str(payload), (*ranks,)))
    return PRIMITIVE.bind(x, payload=payload, ranks=(*ranks,))


def all_fine(ranks: Ranks, is_fine: Array) -> Array:
    """Whether every one of these ranks is."""
    payload = Payload("all_reduce", "SUM", np.dtype(np.int32), (), ())
    count = PRIMITIVE.bind(is_fine.astype(np.int32), payload=payload, ranks=ranks)
    return jnp.equal(count, len(ranks))


def once_for_each_verdict(team: Ranks) -> Share:
    """For ranks that run the same code, and so agree on where a flag may have changed."""
    latest: Array | None = None

    def share(_: Ranks, is_fine: Array) -> Array:
        nonlocal latest
        if is_fine is not latest:
            latest = all_fine(team, is_fine)
        return latest

    return share


def _lower(lowering_context: Any, x: Any, *, payload: Payload, ranks: Ranks) -> Any:
    """Outside a job, as in an estimate, the program's partitions are just this group."""
    groups = _layout.get({}).get(ranks) or one_group(len(ranks))
    return mlir.lower_fun(lambda x: [payload.apply(x, groups)])(lowering_context, x)


mlir.register_lowering(PRIMITIVE, _lower)
