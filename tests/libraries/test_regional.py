"""Layers that are compiled one by one share their graphs and their programs."""

import diffusers
import pytest
import torch
import transformers
from accelerate.utils import compile_regions
from torch._dynamo.utils import counters

from tests.helpers import assert_same, compiles_of, on_both
from tests.libraries.tiny import language_model, sequences

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
# More than Dynamo would trace one function for.
DEEP = 10


def each_layer(model):
    for layer in model.model.layers:
        layer.compile()
    return model


def training(model, device):
    ids = sequences(2).to(device)
    model(ids, labels=ids, use_cache=False).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@torch.no_grad()
def decoding(model, device):
    ids, cache = sequences(2).to(device), transformers.StaticCache(model.config, 16)
    pieces = ids.split([5, 1, 1, 1], dim=1)
    return [model(piece, cache=cache).logits for piece in pieces]


def assert_depth_is_free(build, wrap, job):
    def graphs_and_programs(depth):
        torch.compiler.reset(), counters.clear()
        original, model = on_both(build(depth))
        wrapped, expected = wrap(model), job(original, "cpu")
        programs = compiles_of(lambda: assert_same(job(wrapped, "tpu"), expected, **CLOSE))
        return counters["stats"]["unique_graphs"], programs

    graphs, _ = graphs_and_programs(3)  # A first layer, a middle one and a last one.
    assert graphs > 0
    assert graphs_and_programs(DEEP) == (graphs, 0)


@pytest.mark.parametrize("job", [training, decoding])
@pytest.mark.parametrize("wrap", [each_layer, compile_regions])
def test_a_language_model(wrap, job):
    assert_depth_is_free(lambda depth: language_model("llama", num_hidden_layers=depth), wrap, job)


class Borrower(transformers.modeling_layers.GradientCheckpointingLayer):
    """It also writes to the cache of the layer before it, and scales by its own number."""

    def __init__(self, number):
        super().__init__()
        self.attention = torch.nn.Identity()
        self.attention.layer_idx = number

    def forward(self, x, cache):
        own, _ = cache.update(x, x, self.attention.layer_idx)
        other, _ = cache.update(x * 2, x, self.attention.layer_idx - 1)
        return x + (own - other).sum(2, keepdim=True) / (self.attention.layer_idx + 1)


@torch.no_grad()
def test_a_layer_that_computes_with_its_number():
    def run(device):
        layers = [*map(Borrower, range(3))]
        for layer in layers if device == "tpu" else ():
            layer.compile(fullgraph=True)
        cache = transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=3), 8)
        x = torch.arange(4.0).view(1, 1, 1, 4).to(device)
        for layer in layers * 2:
            x = layer(x, cache)
        return x, [part.keys for part in cache.layers]

    assert_same(run("tpu"), run("cpu"), **CLOSE)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate(cache):
    original, model = on_both(language_model("llama", num_hidden_layers=DEEP))
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    counters.clear()
    tokens = each_layer(model).generate(sequences(2).to("tpu"), **options)
    assert_same(tokens, original.generate(sequences(2), **options))
    assert counters["stats"]["unique_graphs"] <= 4


@pytest.mark.filterwarnings("error:The captured step")
@torch.no_grad()
def test_a_captured_step_is_still_replayed():
    def tokens(model, device, wrap):
        cache = transformers.StaticCache(model.config, 16)
        step = wrap(lambda ids: model(ids, cache=cache).logits)
        for ids in sequences(2).split(1, dim=1):
            torch.tpu.reset_stats()
            yield step(ids.to(device))

    original, model = on_both(language_model("llama"))
    expected = [*tokens(original, "cpu", lambda step: step)]
    actual = [*tokens(each_layer(model), "tpu", torch.tpu.capture)]
    assert torch.tpu.stats().ops == 1
    assert_same(actual, expected, **CLOSE)


def test_diffusers_repeated_blocks():
    def flux(depth):
        torch.manual_seed(0)
        return diffusers.FluxTransformer2DModel(
            in_channels=4,
            num_layers=depth,
            num_single_layers=depth,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=8,
            pooled_projection_dim=8,
            axes_dims_rope=(4, 6, 6),
        )

    def repeated_blocks(model):
        model.compile_repeated_blocks(fullgraph=True)
        return model

    @torch.no_grad()
    def denoise(model, device):
        torch.manual_seed(1)
        shapes = (1, 16, 4), (1, 6, 8), (1, 8), (1,), (16, 3), (6, 3)
        return model(*(torch.rand(shape).to(device) for shape in shapes)).sample

    assert_depth_is_free(flux, repeated_blocks, denoise)
