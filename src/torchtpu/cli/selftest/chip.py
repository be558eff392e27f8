"""Checks of what a TPU does in its own way: start-up, kernels, replays and profiles."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import DeviceType
from torch.nn.attention.varlen import varlen_attn

from torchtpu import device as tpu
from torchtpu import pallas
from torchtpu.cli.selftest.checks import agrees, check, normal, with_gradients
from torchtpu.cli.selftest.timings import seconds


@check("a process takes one chip")
def _one_chip() -> str:
    import jax

    tpu.init()
    assert tpu.platform() != "tpu" or jax.device_count("tpu") == 1, jax.devices("tpu")
    return str(tpu.get_device_properties())


@check("JAX starts first")
def _jax_first() -> str:
    import jax

    array = jax.numpy.ones(3)
    try:
        total = pallas.from_jax(array).sum().item()
    except RuntimeError as error:
        assert "torch.tpu.init()" in str(error), error
        return "it is refused, with the remedy"
    assert total == 3 and (tpu.platform() != "tpu" or jax.device_count("tpu") == 1)
    return "it works"


@agrees("attention: 577 tokens, 4,096 by 77, and a causal batch", 1e-3)
def _attention(device: str) -> Any:
    def both_passes(queries: int, keys: int, **options: Any) -> Any:
        inputs = (normal(device, 2, 2, length, 64) for length in (queries, keys, keys))
        return with_gradients(functools.partial(F.scaled_dot_product_attention, **options), *inputs)

    return both_passes(577, 577), both_passes(4096, 77), both_passes(1024, 1024, is_causal=True)


@agrees("attention in float16 and bfloat16", 3e-2)
def _narrow_attention(device: str) -> Any:
    inputs = (normal(device, 3, 2, 2, 1024, 128, dtype=x) for x in (torch.half, torch.bfloat16))
    return [F.scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in inputs]


@agrees("experts: megablox and XLA's ragged product", 1e-3)
def _experts(device: str) -> Any:
    ends, sizes = torch.tensor([600, 600, 2048], dtype=torch.int32).to(device), [600, 0, 1448]

    def product(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        if device == "tpu":
            return torch._grouped_mm(x, matrices.mT, ends)
        return torch.cat(
            [rows @ each.T for rows, each in zip(x.split(sizes), matrices, strict=True)]
        )

    return with_gradients(product, normal(device, 2048, 256), normal(device, 3, 256, 256))


@agrees("whole rows by gather and scatter")
def _rows(device: str) -> Any:
    index = torch.randint(50, (4, 30, 1)).to(device).expand(-1, -1, 256)
    return with_gradients(lambda x: x.gather(1, index), normal(device, 4, 50, 256))


def doubled(x: torch.Tensor) -> torch.Tensor:
    """By a Pallas kernel."""
    import jax
    from jax.experimental import pallas as pl

    def body(given: Any, result: Any) -> None:
        result[...] = given[...] * 2

    def call(x: jax.Array) -> Any:
        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    result: torch.Tensor = pallas.custom_jax_kernel(call)(x)
    return result


@agrees("a kernel of your own", 0)
def _kernel(device: str) -> Any:
    x = normal(device, 8, 128)
    return doubled(x) if device == "tpu" else x * 2


@agrees("a replay of a deep step", 1e-3)
def _replay(device: str) -> Any:
    layers = (torch.nn.TransformerEncoderLayer(64, 4, 64, 0, batch_first=True) for _ in range(8))
    model = torch.nn.Sequential(*layers).to(device)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), normal(device, 2, 16, 64)

    def step(x: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x)).backward()
        optimizer.step()
        return loss.detach()

    run = tpu.capture(step) if device == "tpu" else step
    return torch.stack([run(x) for _ in range(6)])


@check("a paged write and read cost what they touch")
def _pages() -> str:
    query, rows = normal("cpu", 8, 8, 128), normal("cpu", 8, 8, 128)
    places = torch.tensor([0, 8]), torch.tensor([[1, 0]]), torch.tensor([8])
    given = [x.to("tpu") for x in (query, rows, torch.arange(256, 264), *(x.int() for x in places))]

    def step(pool: torch.Tensor) -> Any:
        query, rows, slots, ends, table, lengths = given
        pool.flatten(0, 1).index_copy_(0, slots, rows)
        paging = {"block_table": table, "seqused_k": lengths, "window_size": (-1, 0)}
        views = pool[:, :, 0::2], pool[:, :, 1::2]
        return varlen_attn(query, *views, ends, None, 8, 8, enable_gqa=True, **paging)  # type: ignore[arg-type]

    q, k, v = (x.transpose(0, 1) for x in (query, rows[:, 0::2], rows[:, 1::2]))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
        0, 1
    )
    times = []
    for pages in (16, 1024):
        with tpu.set_dynamic_shapes(False):
            pool = torch.zeros(pages, 256, 8, 128, device="tpu")
            times.append(seconds(run := functools.partial(tpu.capture(step), pool)))
            torch.testing.assert_close(run().cpu(), expected, rtol=1e-3, atol=1e-3)
    found = f"{times[0] * 1e6:.0f} us with a pool of 16 MiB, and {times[1] * 1e6:.0f} us with 1 GiB"
    assert times[1] < 4 * times[0], found
    return found


@check("a profile has the device's work")
def _profile() -> str:
    x, kinds = normal("tpu", 512, 512), torch.profiler.ProfilerActivity
    (x @ x).cpu()
    with torch.profiler.profile(activities=[kinds.CPU, kinds.PrivateUse1]) as profile:
        (x @ x).cpu()
    own = [each for each in profile.events() or () if each.device_type != DeviceType.CPU]
    assert own, "it has no event of the device's"
    return f"{len(own)} events"
