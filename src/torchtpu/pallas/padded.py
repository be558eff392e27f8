"""A kernel that accepts padding. It is traced for each set of lengths that a plan brings it."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torchtpu.graph import transcript
from torchtpu.ops.kit import extents
from torchtpu.ops.kit.extents import Dim
from torchtpu.ops.kit.numerics import is_exact
from torchtpu.ops.kit.table import BadCall, require
from torchtpu.pallas import tracing
from torchtpu.pallas.padding import EXACT, Padding, sizes_by_letter, with_sizes
from torchtpu.pallas.tracing import KERNELS, Kernel, Types
from torchtpu.runtime.digest import digest
from torchtpu.runtime.tiles import LANES

Lengths = tuple[int, ...]
# Plans outlive their kernels, so no identity is used twice.
_made: collections.Counter[str] = collections.Counter()


class PaddedKernel:
    """Its types are those of one call, so in them only the dimensions with no letter count."""

    def __init__(
        self, name: str, padding: Padding, inputs: Types, outputs: Types, traced: Callable[..., Any]
    ) -> None:
        self.name, self.padding, self.inputs, self.outputs = name, padding, inputs, outputs
        # For each letter's length, a kernel whose first input is the vector of true sizes.
        self._traced: Callable[[Lengths], Kernel] = traced
        self._gradients: dict[tuple[int, ...], PaddedKernel] = {}
        # It is the same in the next process. Each step's digest has its traced kernel's too.
        _made[name] += 1
        self.identity = digest(name, padding, _made[name])
        KERNELS[self.identity] = self

    def __call__(self, arrays: Sequence[Array], dims: Sequence[Sequence[Dim]]) -> list[Array]:
        padding = self.padding
        found = sizes_by_letter(padding.inputs, dims)
        given = {letter: extents.length_of(found[letter]) for letter in padding.letters}
        lengths = _rounded_up(padding, given)
        try:
            kernel = self._traced((*lengths.values(),))
        except RuntimeError as error:
            raise BadCall(str(error)) from error
        require(kernel.error is None, str(kernel.error))
        expected = _resized(padding.outputs, self.outputs, lengths)
        require(kernel.outputs == expected, _misfit(self.name, padding, lengths, kernel.outputs))
        transcript.note_outside_code()
        transcript.note(kernel.identity)
        inputs = [jnp.array([extents.size_of(found[letter]) for letter in given], np.int32)]
        for x, own, like, fill in zip(arrays, dims, kernel.inputs[1:], padding.fills, strict=True):
            true = map(extents.size_of, own)
            longer = [
                (extents.Factor(length, size),) if length > old or extents.is_padded(dim) else ()
                for length, size, old, dim in zip(like.shape, true, x.shape, own, strict=True)
            ]
            inputs.append(extents.masked(extents.resized(x, like.shape), longer, fill))
        results = zip(padding.outputs, kernel(*inputs), strict=True)
        return [extents.resized(y, with_sizes(word, y.shape, given)) for word, y in results]

    def gradient(self, wanted: tuple[int, ...]) -> "PaddedKernel":
        if wanted not in self._gradients:
            own, traced, shifted = self.padding, self._traced, tuple(at + 1 for at in wanted)
            inexact = [at for at, y in enumerate(self.outputs) if not is_exact(y.dtype)]
            words = (
                own.inputs + [own.outputs[at] for at in inexact],
                [own.inputs[i] for i in wanted],
            )
            dims, fills = "->".join(map(",".join, words)), own.fills + [0] * len(inexact)
            self._gradients[wanted] = PaddedKernel(
                f"{self.name}_backward",
                Padding(dims, fills, own.sizes, own.multiple_of),
                [*self.inputs, *(self.outputs[at] for at in inexact)],
                [self.inputs[at] for at in wanted],
                lambda lengths: traced(lengths).gradient(shifted),
            )
        return self._gradients[wanted]


def trace(name: str, function: tracing.Function, inputs: Types, padding: Padding) -> PaddedKernel:
    """The function takes the vector of true sizes first."""

    @functools.cache
    def traced(lengths: Lengths) -> Kernel:
        types = _resized(padding.inputs, inputs, dict(zip(padding.letters, lengths, strict=True)))
        sizes = jax.ShapeDtypeStruct((len(lengths),), np.int32)
        return tracing.trace(name, function, [sizes, *types])

    lengths = _rounded_up(padding, sizes_by_letter(padding.inputs, [x.shape for x in inputs]))
    outputs = traced((*lengths.values(),)).outputs
    # One set of lengths cannot show which sizes of the results follow which.
    longer = {letter: n + LANES * at for at, (letter, n) in enumerate(lengths.items(), 1)}
    for tried in (lengths, _rounded_up(padding, longer)):
        found = traced((*tried.values(),)).outputs
        has_ranks = [y.ndim for y in found] == [*map(len, padding.outputs)]
        if not has_ranks or found != _resized(padding.outputs, outputs, tried):
            raise ValueError(_misfit(name, padding, tried, found))
    return PaddedKernel(name, padding, _resized(padding.inputs, inputs, lengths), outputs, traced)


def _rounded_up(padding: Padding, lengths: dict[str, int]) -> dict[str, int]:
    return {x: lengths[x] + -lengths[x] % padding.multiple_of for x in padding.letters}


def _resized(words: Sequence[str], types: Types, lengths: dict[str, int]) -> Types:
    pairs = zip(words, types, strict=True)
    return [jax.ShapeDtypeStruct(with_sizes(word, x.shape, lengths), x.dtype) for word, x in pairs]


def _misfit(name: str, padding: Padding, lengths: dict[str, int], outputs: Types) -> str:
    return (
        f"The kernel {name} declares Padding({padding.dims!r}), but for the lengths {lengths} it "
        f"returns the shapes {[[*y.shape] for y in outputs]}. Write a word for each result, with "
        f"a letter where it has that letter's length, and {EXACT} only where its size is fixed."
    )
