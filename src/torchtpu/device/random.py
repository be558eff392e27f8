"""Seeds and the state of the default generator. None of this starts the runtime."""

import contextlib
from collections.abc import Iterator

import torch

from torchtpu.device.selection import Device, check_device
from torchtpu.native import core


def default_generator() -> torch.Generator:
    generator: torch.Generator = core().default_generator()
    return generator


def manual_seed(seed: int) -> None:
    default_generator().manual_seed(int(seed))


def seed() -> None:
    """Seed from the operating system's randomness."""
    default_generator().seed()


def initial_seed() -> int:
    return default_generator().initial_seed()


def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    """16 bytes: the seed, then the offset."""
    check_device(device)
    return default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    check_device(device)
    default_generator().set_state(new_state.cpu().contiguous())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


@contextlib.contextmanager
def at_offset(generator: torch.Generator, start: int, end: int) -> Iterator[None]:
    """Both count from the generator's present offset."""
    offset = generator.get_offset()
    generator.set_offset(offset + start)
    try:
        yield
    finally:
        generator.set_offset(offset + end)
