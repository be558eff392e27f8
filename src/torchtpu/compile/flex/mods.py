"""Turns a score or mask function, which Dynamo traced for one score, into a JAX function."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from torch import fx

from torchtpu.compile.flex.scalars import Captured, ScalarRun
from torchtpu.graph import afresh, transcript
from torchtpu.graph.interpreter import NeedsValues
from torchtpu.ops.attention.call import Block, static
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import cast, widen
from torchtpu.ops.kit.table import BadCall, Unsupported
from torchtpu.runtime import client, jax_internals
from torchtpu.runtime.digest import digest

_KNOWN_MODULES = {"torch", "_operator", "math", "builtins"}


class Functions(NamedTuple):
    score: fx.GraphModule
    mask: fx.GraphModule
    # What they captured: the score function's items come first.
    score_count: int
    are_tensors: tuple[bool, ...]


FUNCTIONS: dict[int, Functions] = {}


@functools.lru_cache(maxsize=256)
def identify(*parts: Any) -> int:
    """The digest under which `FUNCTIONS` has these. Equal graphs share it, in any process."""
    functions = Functions(*parts)
    graphs: list[Any] = [graph for mod in functions[:2] for graph in mod.modules()]
    targets = [n.target for g in graphs for n in g.graph.nodes if n.op == "call_function"]
    modules = {(target.__module__ or "torch").split(".")[0] for target in targets}
    # A graph names other code, which may have changed by the next process.
    unique = None if modules <= _KNOWN_MODULES else os.urandom(8).hex()
    identity = digest([graph.code for graph in graphs], functions[2:], unique)
    FUNCTIONS.setdefault(identity, functions)
    return identity


def _steps(graph: fx.GraphModule) -> tuple[fx.Node, Any]:
    """The score, and the result."""
    return next(iter(graph.graph.nodes)), graph.graph.output_node().args[0]


def is_identity(graph: fx.GraphModule) -> bool:
    score, result = _steps(graph)
    return result is score and len(score.users) == 1


def soft_cap_in(graph: fx.GraphModule) -> float | None:
    """The `cap` of `tanh(score / cap) * cap`, which the TPU's kernel can apply."""
    score, result = _steps(graph)
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    if [node.target for node in calls] not in (
        [operator.truediv, tanh, operator.mul] for tanh in (torch.tanh, "tanh")
    ):
        return None
    divided, squashed, scaled = calls
    cap = divided.args[1]
    is_chain = (divided.args[0], squashed.args[0], result) == (score, divided, scaled)
    is_cap = isinstance(cap, int | float) and cap > 0 and {*scaled.args} == {squashed, cap}
    return float(cap) if is_chain and is_cap else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mod:
    captured: Sequence[Captured]
    # Of four indices, some values for one score, and the leaves of `captured`.
    function: Callable[..., Any] = static()
    reads_index: tuple[bool, ...] = static()
    has_checks: bool = static()

    def over(self, block: Block, *by_score: Array) -> tuple[Array, Array]:
        """Its two results, which broadcast to the block."""
        unread = jnp.zeros((1,) * 4, np.int32)
        indices = [block.spread(i) if reads else unread for i, reads in enumerate(self.reads_index)]
        leaves = jax.tree.leaves(self.captured)
        return jnp.vectorize(lambda *own: (*self.function(*own, *leaves),))(*indices, *by_score)


def _traced(
    body: Callable[..., Any], captured: Sequence[Captured], dtypes: Sequence[Any] = ()
) -> Mod:
    effects = context.effects()
    runs = []

    def function(indices: Any, values: Any, captured: Any) -> Any:
        runs.append(ScalarRun(effects, captured, dtypes[0] if dtypes else np.float32))
        return body(runs[0], indices, *values)

    indices, values = (
        [jax.ShapeDtypeStruct((), dtype) for dtype in part] for part in ([np.int32] * 4, dtypes)
    )
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), captured)
    transcript.note_outside_code()
    try:
        with afresh.thread_state(), client.pinned_settings():  # A lowering has autograd off.
            closed = jax.make_jaxpr(function)(indices, values, types)
    except (NeedsValues, Unsupported) as error:
        if context.is_padded():  # The call is tried again, at its exact shapes.
            raise Unsupported(str(error)) from error
        raise BadCall(
            f"flex_attention cannot run this score_mod or mask_mod on tpu, since {error}. "
            "Build it from indexing and pointwise ops."
        ) from error
    is_read = jax_internals.without_dead_code(closed.jaxpr)[1]
    return Mod(captured, jaxpr_as_fun(closed), (*is_read[:4],), runs[0].has_checks)


def trace_mask(graph: fx.GraphModule, captured: Sequence[Captured]) -> Mod:
    """It gives the answer, and whether its indices were in bounds."""

    def body(run: ScalarRun, indices: Sequence[Array]) -> Any:
        return cast(run.read(run.call(graph, *map(run.new, indices))), np.bool_), run.is_valid()

    return _traced(body, captured)


def trace_score(graph: fx.GraphModule, captured: Sequence[Captured], dtype: np.dtype) -> Mod:
    def body(run: ScalarRun, indices: Sequence[Array], score: Array) -> Any:
        changed = run.call(graph, *map(run.new, [score, *indices]))
        return cast(run.read(changed), dtype), run.is_valid()

    return _traced(body, captured, [dtype])


def trace_joint(
    graph: fx.GraphModule, captured: Sequence[Captured], dtype: np.dtype, wanted: Sequence[int]
) -> Mod:
    """It gives the score's gradient, and the sum of each captured element that it read times
    that element's gradient. So PyTorch's formulas apply, and JAX only differentiates the reads."""
    narrow = {position: captured[position].array.dtype for position in wanted}
    captured = [
        c._replace(array=widen(c.array)) if i in wanted else c for i, c in enumerate(captured)
    ]

    def body(run: ScalarRun, indices: Any, score: Array, grad: Array, is_allowed: Array) -> Any:
        run.differentiated = narrow
        given = run.new(score).requires_grad_()
        changed = run.call(graph, given, *map(run.new, indices))
        grads = run.gradients(changed, [given, *(leaf for leaf, _ in run.leaves)], grad)
        grad_score, *others = (jnp.where(is_allowed, x, 0) for x in grads)
        pairs = zip(others, run.leaves, strict=True)
        products = ((lax.stop_gradient(g) * read).sum() for g, (_, read) in pairs)
        return grad_score, sum((cast(x, dtype) for x in products), jnp.zeros((), dtype))

    return _traced(body, captured, [dtype, dtype, np.bool_])
