"""JAX functions and Pallas kernels as ops on `tpu` tensors. JAX is imported at their first use."""

import functools as _functools
from collections.abc import Callable, Sequence
from typing import Any

from torchtpu.pallas.padding import Padding

__all__ = ["Padding", "custom_jax_kernel", "helion_kernel", "jax_op"]


def custom_jax_kernel(
    fn: Callable[..., Any] | None = None,
    *,
    inplace_argnums: int | Sequence[int] = (),
    padding: Padding | None = None,
) -> Any:
    """Make a function of JAX arrays take and return `tpu` tensors, with gradients.

    Arguments that are not tensors are static. The first results are written into the positional
    arguments at `inplace_argnums`, which are returned in their place. Without `padding`, it is
    compiled for each shape.
    """
    if fn is None:
        return _functools.partial(
            custom_jax_kernel, inplace_argnums=inplace_argnums, padding=padding
        )
    from torchtpu.pallas.calling import wrap

    written = [inplace_argnums] if isinstance(inplace_argnums, int) else inplace_argnums
    return wrap(fn, written, padding)


def helion_kernel(kernel: Any, *, padding: Padding | None = None) -> Any:
    """Make a Helion kernel that has the Pallas backend take and return `tpu` tensors."""
    from torchtpu.pallas.calling import wrap

    if not hasattr(kernel, "jax_fn"):
        raise TypeError(
            f"helion_kernel takes a Helion kernel, but got {kernel!r}. "
            'Put @helion.kernel(backend="pallas") below it.'
        )
    return wrap(kernel.jax_fn, (), padding, kernel.name)


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    *,
    donate_argnums: int | Sequence[int] | None = None,
    padding: Padding | None = None,
) -> Any:
    """Make a `torch.library` custom op, such as `"ns::name"`, from an annotated JAX function.

    Results may take the memory of the arguments at `donate_argnums`, which then raise when read.
    """
    if fn is None:
        return _functools.partial(jax_op, name, donate_argnums=donate_argnums, padding=padding)
    from torchtpu.pallas.custom_ops import define

    donated = [donate_argnums] if isinstance(donate_argnums, int) else [*(donate_argnums or ())]
    return define(name, fn, donated, padding)


def to_jax(tensor: Any) -> Any:
    """A `jax.Array` with the tensor's present values. It is a copy, made on the device."""
    from torchtpu.pallas import arrays

    return arrays.to_jax(tensor)


def from_jax(array: Any) -> Any:
    """A `tpu` tensor with the array's values. It is a copy, made on the device."""
    from torchtpu.pallas import arrays

    return arrays.from_jax(array)
