"""The three eager modes."""

import enum

from torchtpu.native import core
from torchtpu.native.protocol import Mode


class EagerMode(enum.Enum):
    """When recorded ops are launched, and whether the host waits for them."""

    DEBUG = "debug"
    STRICT = "strict"
    FUSED = "fused"

    # The spellings of Google's torch-tpu.
    DEFER_NEVER_AND_LAUNCH_BLOCKING = DEBUG
    DEFER_NEVER = STRICT
    DEFER_AND_FUSE = FUSED

    def __eq__(self, other: object) -> bool:
        return self is other or self.value == other

    def __hash__(self) -> int:
        return hash(self.value)

    def __str__(self) -> str:
        return str(self.value)


_current = (EagerMode.STRICT, False)


class set_eager_mode:
    """Switch mode for the whole process. As a context manager, it switches back on exit.

    With `check_finite`, Debug raises at the first op that produces a NaN or an Inf.
    """

    def __init__(self, mode: EagerMode | str, *, check_finite: bool = False) -> None:
        chosen = _parse(mode)
        if check_finite and chosen is not EagerMode.DEBUG:
            raise ValueError(f"check_finite needs the 'debug' mode, but the mode is '{chosen}'.")
        self._previous = _current
        _switch(chosen, check_finite)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch(*self._previous)


def get_eager_mode() -> EagerMode:
    """The current mode, which `torch.tpu.eager_mode` gives too."""
    return _current[0]


def _parse(mode: object) -> EagerMode:
    if isinstance(mode, EagerMode):
        return mode
    if isinstance(mode, str) and mode.lower() in list(EagerMode):
        return EagerMode(mode.lower())
    raise ValueError(
        f"Unknown eager mode {mode!r}. Use 'debug', 'strict', 'fused' or a torch.tpu.EagerMode."
    )


def _switch(mode: EagerMode, check_finite: bool) -> None:
    global _current
    core().set_mode(Mode[mode.name], check_finite)
    _current = (mode, check_finite)
