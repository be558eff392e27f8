"""Checks of the ops that most programs use, against the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from _torchtpu_early.chips import find_chips
from torchtpu import device as tpu
from torchtpu.cli.selftest.checks import agrees, check, normal, with_gradients
from torchtpu.runtime.platform import emulated_chip

# The most that a float32 result is off, in units of the last place, by JAX's table of accuracy.
_CHIPS = ("v5e", "v5p", "v6e", "v7x")
_ERRORS = {
    torch.exp: (116, 109.5, 64.5, 65),
    torch.log: (4030.5, 62, 2.5, 2.5),
    torch.log1p: (4034, 63, 3, 3),
    torch.tanh: (1365.5, 92, 1.5, 1.5),
    torch.sigmoid: (243, 124, 65.5, 64),
    torch.erf: (7.5, 8.5, 1.5, 1.5),
    torch.sin: (3.5, 3.5, 3.5, 3.5),
    torch.rsqrt: (2.5, 2.5, 1.5, 1),
    torch.reciprocal: (198, 40, 1.5, 1.5),
}
# The same table's most for these on a CPU or a GPU.
_ERROR_ON_STAND_INS = 7


@check("functions, within JAX's bounds")
def _functions() -> str:
    x, found = torch.logspace(-3, 1.5, 1 << 16), []
    chip = (getattr(emulated_chip(), "name", None), *find_chips())[tpu.platform() == "tpu"]
    for function, errors in _ERRORS.items():
        exact = function(x.double())
        last_place = torch.ldexp(torch.ones_like(exact), exact.frexp().exponent - 24)
        error = float(((function(x.to("tpu")).cpu() - exact).abs() / last_place).max())
        allowed = errors[_CHIPS.index(chip)] if chip in _CHIPS else max(errors)
        if tpu.platform() != "tpu":
            allowed = max(allowed if chip else 0, _ERROR_ON_STAND_INS)
        found.append(f"{function.__name__} {error:.1f} of {allowed:g}")
        assert error <= allowed, f"units of the last place: {found[-1]}"
    return ", ".join(found)


@agrees("quotients that are whole, or are rounded", 0)
def _quotients(device: str) -> Any:
    x = torch.arange(1.0, 3000).to(device)
    rounded = (torch.div(7 * x, x, rounding_mode=mode) for mode in (None, "trunc", "floor"))
    counts = torch.histc(x, 41, 0, 2993), torch.histc(x.int() if device == "tpu" else x, 64, 0, 63)
    return *rounded, (x * 5).round(decimals=-1), [count.long() for count in counts]


@agrees("a product is rounded before it is added", 0)
def _rounding(device: str) -> Any:
    x, y, z = normal(device, 3, 256, 256)
    for _ in range(4):  # Until Fused has compiled them together.
        result = (x * y + z).cpu()
        tpu.wait_for_compiles()
    return result


@agrees("reductions and softmax", 1e-3)
def _reductions(device: str) -> Any:
    x = normal(device, 33, 1000)
    return x.sum(1), x.var(0), x.amax(1), x.argmax(1), x.cumsum(1), x.log_softmax(1)


@agrees("int64", 0)
def _integers(device: str) -> Any:
    x = torch.randint(-(2**62), 2**62, (16, 16)).to(device)
    return x * x, x // 1000003, x % -7, x @ x, x.sort().values, x >> 40, x + 2**40


@agrees("float64, to a TPU's emulated precision", 1e-11)
def _doubles(device: str) -> Any:
    x = normal(device, 64, 64, dtype=torch.float64)
    return x * x + 0.1, x.sum(0), x @ x


@agrees("float32 matmul and convolution")
def _products(device: str) -> Any:
    x, image, filters = (normal(device, *s) for s in ((130, 130), (2, 8, 9, 9), (16, 8, 3, 3)))
    return with_gradients(lambda x: x @ x.T, x), with_gradients(F.conv2d, image, filters)


@agrees("bfloat16 matmul", 2e-2)
def _narrow_products(device: str) -> Any:
    x = normal(device, 256, 256, dtype=torch.bfloat16)
    return x @ x / 16


@agrees("attention over 2,048 tokens", 1e-3)
def _attention(device: str) -> Any:
    inputs = (normal(device, 1, heads, 2048, 128) for heads in (4, 2, 2))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return with_gradients(attend, *inputs)


@agrees("views and in-place writes")
def _views(device: str) -> Any:
    x = normal(device, 40, 50)
    before = x.clone()
    x.T[3:20:2].mul_(2)
    x.diagonal().zero_()
    x.view(torch.int32)[0] += 1
    return x, before


@agrees("indexing and sorting")
def _indexing(device: str) -> Any:
    x, index = normal(device, 100, 30), torch.randint(100, (500,)).to(device)
    return with_gradients(lambda x: x[index], x), x.topk(5), x[x > 1]


@agrees("a bad index raises", 0)
def _bad_index(device: str) -> Any:
    try:
        return normal(device, 4)[torch.tensor([4]).to(device)].cpu()
    except IndexError:
        return torch.tensor(True)


@agrees("linear algebra and FFT", 1e-3)
def _linear_algebra(device: str) -> Any:
    x = normal(device, 16, 16) + 8 * torch.eye(16, device=device)
    return x.inverse(), torch.linalg.svdvals(x), torch.fft.rfft(x)


@agrees("moments of random numbers", 2e-2)
def _moments(device: str) -> Any:
    draws = torch.randn(1 << 20, device=device), torch.rand(1 << 20, device=device)
    return [torch.std_mean(x) for x in (*draws, F.dropout(draws[1], 0.3))]


def training_step(device: str, wrap: Callable[..., Any] = lambda m: m) -> Callable[[], float]:
    layers = (nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(2))
    model = nn.Sequential(*layers).to(device)
    optimizer, forward = torch.optim.AdamW(model.parameters()), wrap(model)
    x, y = normal(device, 4, 64, 128), normal(device, 4, 64, 128)

    def step() -> float:
        optimizer.zero_grad()
        loss = F.mse_loss(forward(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _losses(step: Callable[[], float]) -> torch.Tensor:
    losses = []
    for _ in range(5):
        losses.append(step())
        tpu.wait_for_compiles()
    return torch.tensor(losses)


agrees("training a transformer", 1e-3)(lambda device: _losses(training_step(device)))


@agrees("training under torch.compile", 1e-3)
def _compiled_training(device: str) -> Any:
    backend = "tpu" if device == "tpu" else "eager"
    return _losses(training_step(device, lambda model: torch.compile(model, backend=backend)))


@agrees("adding into repeated rows")
def _(device: str) -> Any:
    """The Hub's kernel for experts reports that a TPU gets this shape wrong."""
    rows = torch.randint(64, (512,)).to(device)
    return normal(device, 64, 2816).index_add(0, rows, normal(device, 512, 2816))
