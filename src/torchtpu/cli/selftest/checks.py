"""The table of checks, and the two kinds of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchtpu import device as tpu

MODES = ("debug", "strict", "fused")


class Check(NamedTuple):
    # It raises, or gives what it has measured.
    run: Callable[[], str | None]
    needs_ranks: bool


CHECKS: dict[str, Check] = {}


def check(name: str, needs_ranks: bool = False) -> Callable[[Callable[[], str | None]], None]:
    return lambda function: CHECKS.update({name: Check(function, needs_ranks)})


def agrees(name: str, tolerance: float = 1e-4) -> Callable[[Callable[[str], Any]], None]:
    """For a function from a device's name to tensors that should be the same on each."""

    def register(function: Callable[[str], Any]) -> None:
        def seeded(device: str) -> Any:
            torch.manual_seed(0)
            return function(device)

        @check(name)
        def _() -> None:
            expected = seeded("cpu")
            close: dict[str, Any] = {"rtol": tolerance, "atol": tolerance}
            for mode in MODES:
                with tpu.set_eager_mode(mode):
                    say: Any = f"in {mode}: {{}}".format
                    torch.testing.assert_close(
                        seeded("tpu"), expected, check_device=False, msg=say, **close
                    )

    return register


def normal(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape).to(device, dtype)


def with_gradients(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Any:
    result = function(*(x.requires_grad_() for x in inputs))
    weights = normal(result.device.type, *result.shape, dtype=result.dtype)
    return result, torch.autograd.grad(result, inputs, weights)
