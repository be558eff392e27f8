"""`torchtpu selftest`: numerical checks against the CPU, and timings, on the present device."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchtpu import device as tpu
from torchtpu.cli.doctor import doctor
from torchtpu.device.registration import register

_MODES = ("debug", "strict", "fused")
_SECONDS_PER_TIMING = 1.0
# From a device's name to tensors that should be the same on each, and the tolerance for that.
_CHECKS: dict[str, tuple[Callable[[str], Any], float]] = {}


def _check(name: str, tolerance: float = 1e-4) -> Callable[[Callable[[str], Any]], None]:
    return lambda function: _CHECKS.update({name: (function, tolerance)})


def _random(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape).to(device, dtype)


def _with_gradients(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Any:
    result = function(*(x.requires_grad_() for x in inputs))
    weights = _random(result.device.type, *result.shape, dtype=result.dtype)
    return result, torch.autograd.grad(result, inputs, weights)


@_check("pointwise functions")
def _pointwise(device: str) -> Any:
    x = _random(device, 64, 200)
    return x.exp(), x.abs().log1p(), x.tanh(), x.erf(), x.sin(), F.gelu(x), 1 / (x.abs() + 1)


@_check("reductions and softmax")
def _reductions(device: str) -> Any:
    x = _random(device, 33, 1000)
    return x.sum(1), x.var(0), x.amax(1), x.argmax(1), x.cumsum(1), x.log_softmax(1)


@_check("int64", 0)
def _integers(device: str) -> Any:
    x = torch.randint(-(2**62), 2**62, (16, 16)).to(device)
    return x * x, x // 1000003, x % -7, x @ x, x.sort().values, x >> 40, x + 2**40


@_check("float64, to a TPU's emulated precision", 1e-11)
def _doubles(device: str) -> Any:
    x = _random(device, 64, 64, dtype=torch.float64)
    return x * x + 0.1, x.sum(0), x @ x


@_check("float32 matmul and convolution")
def _products(device: str) -> Any:
    x, image, filters = (_random(device, *s) for s in ((130, 130), (2, 8, 9, 9), (16, 8, 3, 3)))
    return _with_gradients(lambda x: x @ x.T, x), _with_gradients(F.conv2d, image, filters)


@_check("bfloat16 matmul", 2e-2)
def _narrow_products(device: str) -> Any:
    x = _random(device, 256, 256, dtype=torch.bfloat16)
    return x @ x / 16


@_check("attention over 2,048 tokens", 1e-3)
def _attention(device: str) -> Any:
    inputs = (_random(device, 1, heads, 2048, 128) for heads in (4, 2, 2))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return _with_gradients(attend, *inputs)


@_check("views and in-place writes")
def _views(device: str) -> Any:
    x = _random(device, 40, 50)
    before = x.clone()
    x.T[3:20:2].mul_(2)
    x.diagonal().zero_()
    x.view(torch.int32)[0] += 1
    return x, before


@_check("indexing and sorting")
def _indexing(device: str) -> Any:
    x, index = _random(device, 100, 30), torch.randint(100, (500,)).to(device)
    return _with_gradients(lambda x: x[index], x), x.topk(5), x[x > 1]


@_check("a bad index raises", 0)
def _bad_index(device: str) -> Any:
    try:
        return _random(device, 4)[torch.tensor([4]).to(device)].cpu()
    except IndexError:
        return torch.tensor(True)


@_check("linear algebra and FFT", 1e-3)
def _linear_algebra(device: str) -> Any:
    x = _random(device, 16, 16) + 8 * torch.eye(16, device=device)
    return x.inverse(), torch.linalg.svdvals(x), torch.fft.rfft(x)


@_check("moments of random numbers", 2e-2)
def _moments(device: str) -> Any:
    draws = torch.randn(1 << 20, device=device), torch.rand(1 << 20, device=device)
    return [torch.std_mean(x) for x in (*draws, F.dropout(draws[1], 0.3))]


def _training_step(device: str, wrap: Callable[..., Any] = lambda m: m) -> Callable[[], float]:
    layers = (nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(2))
    model = nn.Sequential(*layers).to(device)
    optimizer, forward = torch.optim.AdamW(model.parameters()), wrap(model)
    x, y = _random(device, 4, 64, 128), _random(device, 4, 64, 128)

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


_check("training a transformer", 1e-3)(lambda device: _losses(_training_step(device)))


@_check("training under torch.compile", 1e-3)
def _compiled_training(device: str) -> Any:
    backend = "tpu" if device == "tpu" else "eager"
    return _losses(_training_step(device, lambda model: torch.compile(model, backend=backend)))


def _failure(function: Callable[[str], Any], tolerance: float) -> str | None:
    try:
        results = [(torch.manual_seed(0), function(device))[1] for device in ("tpu", "cpu")]
        torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, check_device=False)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return None


def _seconds(work: Callable[[], Any]) -> float:
    def timed() -> float:
        start = time.perf_counter()
        kept = work()  # noqa: F841  Fused computes only what is held.
        tpu.synchronize()
        return time.perf_counter() - start

    for _ in range(3):
        timed()
        tpu.wait_for_compiles()
    times = [timed()]
    while sum(times) < _SECONDS_PER_TIMING:
        times.append(timed())
    return statistics.median(times)


def _timings() -> Iterator[str]:
    size = 8192 if tpu.platform() != "cpu" else 1024
    for dtype in (torch.bfloat16, torch.float32):
        x = _random("tpu", size, size, dtype=dtype)
        rate = 2 * size**3 / _seconds(functools.partial(torch.mm, x, x)) / 1e12
        yield f"{size}x{size} matmul, {dtype}: {rate:.3g} TFLOP/s"
    host, tiny = torch.ones(1 << 24), torch.ones(4).to("tpu")
    yield f"upload: {host.nbytes / _seconds(lambda: host.to('tpu')) / 1e9:.3g} GB/s"
    yield f"one op and a read: {_seconds(lambda: (tiny + 1).cpu()) * 1e6:.0f} us"
    for mode in _MODES:
        with tpu.set_eager_mode(mode):
            yield f"training step, {mode}: {_seconds(_training_step('tpu')) * 1e3:.3g} ms"


def selftest() -> int:
    doctor()
    register()
    warnings.filterwarnings("ignore", "The tpu device is not running on a TPU")
    print(f"\ndevice: {tpu.get_device_properties()}")
    failures = 0
    for name, (function, tolerance) in _CHECKS.items():
        found = {}
        for mode in _MODES:
            with tpu.set_eager_mode(mode):
                found[mode] = _failure(function, tolerance)
        failures += any(found.values())
        print(f"{'FAILED' if any(found.values()) else 'ok':<8}{name}", flush=True)
        print(*(f"        {mode}: {why}\n" for mode, why in found.items() if why), sep="", end="")
    print(f"\nTimings on {tpu.get_device_name()}:")
    for line in _timings():
        print(f"  {line}", flush=True)
    print(f"\n{tpu.stats()}\n{len(_CHECKS) - failures} of {len(_CHECKS)} checks passed.")
    return int(bool(failures))
