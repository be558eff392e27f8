import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import torchtpu
from torchtpu.distributed.nodes import PRIMITIVE
from torchtpu.distributed.payloads import Payload
from torchtpu.preflight.temporaries import temporary_bytes
from torchtpu.runtime import tiles

MIB = 1 << 20


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


def layers(count, width=1024):
    return nn.Sequential(*(nn.Linear(width, width, False, "meta") for _ in range(count)))


def test_inference_needs_the_weights_the_input_and_two_activations():
    with torch.no_grad():
        result = torchtpu.estimate(layers(4), meta(2048, 1024))
    assert result.fits
    assert result.breakdown["parameters"] == 16 * MIB
    assert result.breakdown["inputs and buffers"] == 8 * MIB
    assert result.breakdown["activations and gradients"] == 16 * MIB
    assert result.peak_bytes == sum(result.breakdown.values())
    assert "parameters" in str(result) and "16.00 MiB" in str(result) and "not run" in str(result)


def test_a_training_step_counts_activations_beside_the_optimizers_state(mode):
    model = layers(3)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(2):
        result = torchtpu.estimate(step, meta(16384, 1024))
        *held, activations, temporaries = (nbytes / MIB for nbytes in result.breakdown.values())
        assert held == [12, 24, 64]
        assert 128 <= activations + temporaries <= 300
    assert all(p.is_meta and p.grad is None for p in model.parameters())
    assert all(state["exp_avg"].is_meta for state in optimizer.state.values())


@torch.no_grad()
def test_what_fits_depends_on_the_chip_and_not_on_this_machine():
    model = layers(10, 32768)  # 40 GiB
    fits = {c: torchtpu.estimate(model, meta(8, 32768), chip=c).fits for c in ("v6e", "v5p")}
    assert fits == {"v6e": False, "v5p": True}


def test_one_program_that_is_too_large_does_not_fit():
    result = torchtpu.estimate(lambda x: x @ x.T, meta(131072, 128), chip="v5e")
    assert not result.fits
    assert result.peak_bytes >= 64 << 30


def test_tied_weights_count_once_and_padding_counts():
    first, second = nn.Linear(1025, 1025, False, "meta"), nn.Linear(1025, 1025, False, "meta")
    second.weight = first.weight
    result = torchtpu.estimate(nn.Sequential(first, second), meta(8, 1025))
    assert result.breakdown["parameters"] == 1032 * 1152 * 4


def test_autocast_checkpointing_and_compile_apply():
    model, x = layers(8), meta(16384, 1024, requires_grad=True)

    def peak(forward):
        return torchtpu.estimate(lambda: forward(x).sum().backward()).peak_bytes

    plain = peak(model)
    assert peak(torch.autocast("tpu")(model)) < 0.9 * plain
    in_halves = torch.utils.checkpoint.checkpoint_sequential
    assert peak(lambda x: in_halves(model, 2, x, use_reentrant=False)) < 0.9 * plain
    assert 0.5 * plain < peak(torch.compile(model)) < 1.5 * plain


def test_a_size_that_depends_on_values_is_noted():
    result = torchtpu.estimate(lambda x: x[x > 0], meta(100))
    assert "test_estimate.py" in result.notes[0]


def test_real_tensors_are_left_as_they_were(mode):
    model, real = nn.Linear(4, 4).to("tpu"), torch.ones(4).to("tpu") + 1
    before, state = model.weight.cpu(), torch.tpu.get_rng_state()
    assert torchtpu.estimate(model, real).fits
    assert torchtpu.estimate(lambda x: x.add_(1).bernoulli_(), real).fits
    with pytest.raises(ValueError, match="meta"):
        torchtpu.estimate(lambda: real.add_(1))
    assert torch.equal(model.weight.cpu(), before)
    assert torch.equal(torch.tpu.get_rng_state(), state)
    assert (real + 1).tolist() == [3] * 4


def test_an_unknown_chip_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'v9'.*v5e, v5p, v6e, v7x"):
        torchtpu.estimate(layers(1), meta(8, 1024), chip="v9")


def test_without_libtpu_an_estimate_says_what_it_could_not_see(monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", "/no/libtpu.so")
    result = torchtpu.estimate(layers(1), meta(8, 1024))
    assert result.level == "lowered"
    assert all(words in str(result) for words in ("Lowered for v6e", "VMEM", "temporaries"))


@pytest.mark.parametrize(
    ("function", "stored"),
    [
        (lambda x: jnp.tanh(x * 2) + x, 0),
        (lambda x: jnp.tanh(x @ x), 0),
        (lambda x: jnp.tanh(x @ x) @ x, 1),
        (lambda x: (x @ x @ x @ x @ x).sum(), 2),
        (lambda x: jax.lax.scan(lambda y, _: (y @ x @ x, None), x, length=9)[0], 1),
    ],
)
def test_the_rule_for_temporaries_counts_what_is_stored_between_products(function, stored):
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((512, 512), jnp.float32)).jaxpr
    assert temporary_bytes(jaxpr) // MIB == stored


def test_the_rule_for_temporaries_counts_gathered_weights():
    def gathered_sum(x):
        payload = Payload("all_gather", "", x.dtype, x.shape, (4, *x.shape))
        return PRIMITIVE.bind(x, payload=payload, ranks=(0, 1, 2, 3)).sum()

    jaxpr = jax.make_jaxpr(gathered_sum)(jax.ShapeDtypeStruct((512, 512), jnp.float32)).jaxpr
    assert temporary_bytes(jaxpr) // MIB == 4


@pytest.mark.parametrize(
    ("dtype", "shape", "elements"),
    [
        ("float32", (7,), 128),
        ("float32", (3000,), 3072),
        ("float32", (300, 3), 4 * 384),
        ("float32", (1025, 1025), 1032 * 1152),
        ("int8", (2, 128), 4 * 128),
        ("float32", (5, 0), 0),
    ],
)
def test_an_array_takes_whole_tiles(dtype, shape, elements):
    assert tiles.modelled_bytes(np.dtype(dtype), shape) == elements * np.dtype(dtype).itemsize
