"""The programs of eager collectives. Each has a partition on just the ranks that take part."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.distributed import exchanges
from torchtpu.distributed.payloads import Payload
from torchtpu.programs import reasons, replicas
from torchtpu.runtime import compiler
from torchtpu.runtime.digest import digest

HEADER_BYTES = 256
# XLA's CPU client runs a program of under 1,000 operations on the calling thread, which would wait.
_BALLAST = 2048
_FLAG = jax.ShapeDtypeStruct((), np.bool_)


class NamedExecutable(NamedTuple):
    name: int
    executable: Any


class Function(NamedTuple):
    """It gives a flag, and then its result."""

    function: Callable[..., tuple[Array, Array]]
    arguments: list[jax.ShapeDtypeStruct]
    donated: tuple[int, ...] = ()


def agreement(count: int) -> Function:
    """From this rank's header, and whether its checks have passed, to whether all ranks have the
    same header and are fine. Then come all the headers, each followed by its rank's flag."""

    def agree(header: Array, is_fine: Array) -> tuple[Array, Array]:
        own = jnp.append(header, is_fine.astype(np.uint32))
        headers = exchanges.stacked(own, exchanges.one_group(count))
        return (headers == own).all() & is_fine, headers

    return Function(agree, [jax.ShapeDtypeStruct((HEADER_BYTES // 4,), np.uint32), _FLAG])


def guarded(payload: Payload, count: int, donates: bool = False) -> Function:
    """From whether the ranks agree, and a buffer, to the same flag and the result."""

    def skip(x: Array) -> Array:
        return x if donates else jnp.zeros(payload.result_shape, payload.dtype)

    def run(agreed: Array, x: Array) -> tuple[Array, Array]:
        return agreed, lax.cond(
            agreed, lambda x: payload.apply(x, exchanges.one_group(count)), skip, x
        )

    run.__name__ = payload.kind
    return Function(run, [_FLAG, payload.argument], (1,) if donates else ())


@functools.lru_cache(maxsize=1024)
def compiled(make: Callable[..., Function], devices: tuple[Any, ...], *parts: Any) -> Any:
    """The executable of `make(*parts)`, with its name."""
    function, arguments, donated = make(*parts)

    @functools.wraps(function)
    def with_ballast(*arrays: Array) -> tuple[Array, Array]:
        flag, result = function(*arrays)
        return lax.optimization_barrier(jnp.broadcast_to(flag, _BALLAST)).all(), result

    chosen = with_ballast if devices[0].platform == "cpu" else function
    name = digest(make.__name__, parts)
    lower = functools.partial(compiler.lower, chosen, arguments, donated)
    reason = f"it is the first {parts[0] if isinstance(parts[0], Payload) else 'header'}"
    tell = functools.partial(reasons.tell_plainly, "a collective", reason)
    return NamedExecutable(name, replicas.executable(name, lower, devices, tell))
