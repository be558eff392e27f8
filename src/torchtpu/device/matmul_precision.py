"""How precisely the matrix unit multiplies float32."""

import contextlib
import enum
from collections.abc import Iterator

from torchtpu.native import core, protocol
from torchtpu.runtime.overrides import Overrides

_overrides = Overrides[protocol.Precision | None](lambda level: core().set_precision(level), None)


class Precision(enum.Enum):
    """On a TPU these take one, three and six bfloat16 passes."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


@contextlib.contextmanager
def precision(level: Precision) -> Iterator[None]:
    """Override `torch.set_float32_matmul_precision` for the whole process, within a block."""
    if not isinstance(level, Precision):
        raise TypeError(
            f"Unknown precision {level!r}. Use torch.tpu.Precision.DEFAULT, HIGH or HIGHEST."
        )
    with _overrides.block(protocol.Precision[level.name]):
        yield
