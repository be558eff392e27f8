"""What a kernel says about the padding that it accepts."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

EXACT = "_"
_SIDE = r"[A-Za-z_]*(,[A-Za-z_]*)*"


@dataclasses.dataclass(frozen=True)
class Padding:
    """Lets a kernel run on padded dimensions, so that it is not compiled for each of their sizes.

    dims: a word for each tensor and each result, as in "bt_, _ -> bt_". A letter is a dimension
        that may be padded, and `_` one that stays exact.
    fill: what the padding reads as, in all tensors or in each.
    sizes: the name of a keyword argument, which gets a dict of each letter's true size.
    multiple_of: the kernel gets only lengths that this divides, for each letter.
    """

    dims: str
    fill: float | Sequence[float] = 0
    sizes: str | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.dims, str) and re.fullmatch(f"{_SIDE}->{_SIDE}", self._text)):
            raise ValueError(
                f"Padding cannot read dims={self.dims!r}. Write a word for each tensor and each "
                'result, with a letter or _ for each dimension, as in "bt_, _ -> bt_".'
            )
        if unknown := sorted({*"".join(self.outputs)} - {*self.letters, EXACT}):
            raise ValueError(
                f"In Padding({self.dims!r}), no tensor has the letter {unknown[0]}, so its size is "
                "not known. Give it to a tensor's dimension too, or write _ in its place."
            )
        are_numbers = all(isinstance(fill, int | float) for fill in self.fills)
        if not are_numbers or len(self.fills) != len(self.inputs):
            raise ValueError(
                f"Padding({self.dims!r}) got fill={self.fill!r}. Pass one number, or one for each "
                f"of its {len(self.inputs)} tensors."
            )
        if not (self.sizes is None or isinstance(self.sizes, str)):
            raise ValueError(
                f"Padding got sizes={self.sizes!r}. Pass the name of the kernel's keyword argument "
                "that is to get the true sizes."
            )
        if not (isinstance(self.multiple_of, int) and self.multiple_of > 0):
            raise ValueError(f"Padding got multiple_of={self.multiple_of!r}. Pass a positive int.")

    @property
    def _text(self) -> str:
        return "".join(self.dims.split())

    @property
    def inputs(self) -> list[str]:
        return self._text.partition("->")[0].split(",")

    @property
    def outputs(self) -> list[str]:
        return self._text.partition("->")[2].split(",")

    @property
    def letters(self) -> list[str]:
        return sorted({*"".join(self.inputs)} - {EXACT})

    @property
    def fills(self) -> list[Any]:
        return [*self.fill] if isinstance(self.fill, Sequence) else [self.fill] * len(self.inputs)


def check_shapes(padding: Padding, name: str, shapes: Sequence[Sequence[Any]]) -> None:
    """Raise unless it describes tensors of these shapes."""
    declared = f"The kernel {name} declares Padding({padding.dims!r})"
    if [*map(len, shapes)] != [*map(len, padding.inputs)]:
        raise TypeError(
            f"{declared}, but got tensors of shapes {[*map(list, shapes)]}. Write a word for "
            "each tensor, with a letter or _ for each of its dimensions."
        )
    sizes = sizes_by_letter(padding.inputs, shapes)
    for word, shape in zip(padding.inputs, shapes, strict=True):
        for letter, size in zip(word, shape, strict=True):
            if letter != EXACT and size != sizes[letter]:
                raise ValueError(
                    f"{declared}, but {letter} has the sizes {size} and {sizes[letter]}. Give "
                    "dimensions of different sizes different letters."
                )


def sizes_by_letter(words: Sequence[str], shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    pairs = (zip(*pair, strict=True) for pair in zip(words, shapes, strict=True))
    return {letter: size for own in pairs for letter, size in own if letter != EXACT}


def with_sizes(word: str, shape: Sequence[Any], sizes: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(sizes.get(letter, size) for letter, size in zip(word, shape, strict=True))
