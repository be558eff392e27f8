"""Traces a kernel for one signature, and names it by the program that it lowers to."""

import contextlib
import functools
import hashlib
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxpr_as_fun

from torchtpu import device
from torchtpu.ops.kit import tpu_variants
from torchtpu.ops.kit.numerics import is_exact
from torchtpu.runtime import client, compiler, lowered, offline, tpu_host
from torchtpu.runtime.chips import CHIPS
from torchtpu.runtime.platform import emulated_chip

Types = Sequence[jax.ShapeDtypeStruct]
# From arrays to a flat list of arrays.
Function = Callable[..., list[Array]]

# Ops refer to a kernel, plain or padded, by its identity, for as long as its function lives.
KERNELS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Kernel:
    def __init__(self, name: str, function: Function, inputs: Types, outputs: Types) -> None:
        self.name, self.function, self.inputs, self.outputs = name, function, inputs, outputs
        self.jaxpr: Any = None
        self.error: str | None = None
        self.identity = secrets.randbits(63)
        self._gradients: dict[tuple[int, ...], Kernel] = {}

    def __call__(self, *arrays: Array) -> list[Array]:
        x64 = tpu_variants.has_64_bits(self.inputs)
        return tpu_variants.bind(self.jaxpr, self.function, x64, *arrays)

    def gradient(self, wanted: tuple[int, ...]) -> "Kernel":
        """From the inputs and the inexact outputs' gradients to those of the `wanted` inputs."""
        if wanted not in self._gradients:
            self._gradients[wanted] = self._trace_gradient(wanted)
        return self._gradients[wanted]

    def _trace_gradient(self, wanted: tuple[int, ...]) -> "Kernel":
        function, count = self.function, len(self.inputs)

        def pull_back(*arrays: Array) -> list[Array]:
            def of_wanted(*varied: Array) -> list[Array]:
                chosen = dict(enumerate(arrays[:count])) | dict(zip(wanted, varied, strict=True))
                return [y for y in function(*chosen.values()) if not is_exact(y.dtype)]

            # For complex numbers, PyTorch's gradients are the conjugates of JAX's.
            _, transpose = jax.vjp(of_wanted, *(arrays[position] for position in wanted))
            return [jnp.conj(x) for x in transpose([jnp.conj(grad) for grad in arrays[count:]])]

        name = f"{self.name}_backward"
        inputs = [*self.inputs, *(y for y in self.outputs if not is_exact(y.dtype))]
        try:
            return trace(name, pull_back, inputs)
        except RuntimeError as error:
            # `torch.compile` traces the backward pass early, so this is raised only when it runs.
            failed = Kernel(name, pull_back, inputs, [self.inputs[position] for position in wanted])
            failed.error = (
                f"The kernel {self.name} has no derivative. Give it one with jax.custom_vjp, or "
                f"call it under torch.no_grad(). JAX said: {error.__cause__}"
            )
            return KERNELS.setdefault(failed.identity, failed)


def trace(name: str, function: Function, inputs: Types) -> Kernel:
    device.init()
    first_error = None
    for attempt in _attempts():
        try:
            with client.pinned_settings(), jax.default_matmul_precision(None):
                with jax.enable_x64(tpu_variants.has_64_bits(inputs)):
                    jaxpr = attempt(function, inputs)
                outputs = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in jaxpr.out_avals]
            kernel = Kernel(name, function, inputs, outputs)
            kernel.jaxpr = jaxpr
            text = compiler.lower(kernel.__call__, inputs, (), client.device())[0].as_text()
        except Exception as error:
            first_error = first_error or error
            if isinstance(error, jax.errors.JAXTypeError):
                break
            continue
        if "callback" not in text:  # What a callback does is not in the text.
            constants = (np.asarray(constant).tobytes() for constant in jaxpr.consts)
            hashed = hashlib.blake2b(b"".join([name.encode(), text.encode(), *constants]))
            kernel.identity = int.from_bytes(hashed.digest()[:8], signed=True)
            # Two kernels may agree here, and yet have different derivatives.
            while kernel.identity in KERNELS:
                kernel.identity ^= secrets.randbits(63)
        return KERNELS.setdefault(kernel.identity, kernel)
    described = ", ".join(f"{x.dtype}{[*x.shape]}" for x in inputs) or "no tensors"
    raise RuntimeError(
        f"The kernel {name} cannot be traced or lowered for {described}: "
        f"{type(first_error).__name__}: {first_error}\n"
        "It must be a function that jax.jit accepts, whose static arguments are not tensors."
    ) from first_error


def _attempts() -> Iterator[Callable[[Function, Types], Any]]:
    if client.device().platform == "tpu":
        yield _jaxpr_of
        return
    for posing in (contextlib.nullcontext, _as_if_on_tpu):
        yield functools.partial(_interpreted, posing)
        yield functools.partial(_simulated, posing)
    yield _only_lowered


def _jaxpr_of(function: Function, inputs: Types) -> Any:
    return jax.make_jaxpr(lambda *arrays: function(*arrays))(*inputs)  # Never from JAX's cache.


def _as_if_on_tpu() -> Any:
    """Tokamax chooses its target from the default device, which only libtpu can describe."""
    chip = emulated_chip() or CHIPS["v6e"]
    if tpu_host.has_libtpu():
        return jax.default_device(offline.devices(chip)[0])
    return lowered.posing_as(chip)


def _interpreted(posing: Callable[[], Any], function: Function, inputs: Types) -> Any:
    """Pallas's plain interpreter makes ordinary XLA code, but lacks some of a TPU's primitives."""
    plain: Any = True
    with posing(), pltpu.force_tpu_interpret_mode(plain):
        return _jaxpr_of(function, inputs)


def _simulated(posing: Callable[[], Any], function: Function, inputs: Types) -> Any:
    """Its TPU interpreter has them all. That runs on the host, so here it is one callback."""
    with posing(), pltpu.force_tpu_interpret_mode():
        jaxpr = _jaxpr_of(function, inputs)
    host = jax.local_devices(backend="cpu")[0]
    with jax.default_device(host):
        program = jax.jit(jaxpr_as_fun(jaxpr)).lower(*inputs).compile()

    def simulate(*arrays: Any) -> list[np.ndarray]:
        with jax.enable_x64(tpu_variants.has_64_bits(inputs)), jax.default_device(host):
            return [np.asarray(result) for result in program(*map(np.asarray, arrays))]

    return _as_callback(simulate, jaxpr, inputs)


def _only_lowered(function: Function, inputs: Types) -> Any:
    """Neither interpreter takes it. If a TPU does, it can still be sized and checked."""
    with _as_if_on_tpu():
        traced = jax.jit(lambda *arrays: function(*arrays)).trace(*inputs)
        traced.lower(lowering_platforms=("tpu",))

    def refuse(*_: Any) -> None:
        raise RuntimeError(
            "This kernel needs a TPU, since Pallas's interpreters cannot run it. "
            "Without one, use torchtpu.estimate to lower it."
        )

    return _as_callback(refuse, traced.jaxpr, inputs)


def _as_callback(callback: Callable[..., Any], jaxpr: Any, inputs: Types) -> Any:
    outputs = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in jaxpr.out_avals]
    return _jaxpr_of(functools.partial(jax.pure_callback, callback, outputs), inputs)
