"""Makes one program of several partitions from a program that was lowered for one device.

That is the form in which JAX runs `shard_map` on a slice. Each array claims to be replicated, so
it keeps its shape, and nothing relies on the ranks' contents being equal.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from torchtpu.runtime import client, jax_internals

_own_part = Primitive("own_part")
_own_part.multiple_results = True
_own_part.def_abstract_eval(
    lambda *_, lowered: [jax.core.ShapedArray(x.shape, x.dtype) for x in lowered.out_info]
)
mlir.register_lowering(
    _own_part,
    lambda context, *operands, lowered: jax_internals.call_module(
        context, lowered.compiler_ir("stablehlo"), operands
    ),
)


def over(count: int, lowered: jax.stages.Lowered, platform: str) -> Any:
    """The module."""
    mesh, whole = AbstractMesh((count,), ("ranks",)), PartitionSpec()
    everywhere, given = NamedSharding(mesh, whole), jax.tree.leaves(lowered.args_info)

    def run(*arrays: jax.Array) -> Any:
        return _own_part.bind(*arrays, lowered=lowered)

    own: Any = lowered.compiler_ir("stablehlo")
    run.__name__ = own.operation.attributes["sym_name"].value.removeprefix("jit_")
    mapped = jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    donated = [position for position, each in enumerate(given) if each.donated]
    jitted = jax.jit(mapped, out_shardings=everywhere, donate_argnums=donated, keep_unused=True)
    with client.pinned_settings():
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere) for x in given)
        return jitted.trace(*types).lower(lowering_platforms=(platform,)).compiler_ir("stablehlo")
