"""A plain `generate` replays its steps, and gives what it gives on the CPU."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DynamicCache,
    StoppingCriteria,
)

from sweeps.padded import poisoned
from tests.helpers import assert_same, on_both, to
from tests.libraries.tiny import VOCABULARY, language_model, sequences
from torchtpu.capture.recording import Recording
from torchtpu.device import startup
from torchtpu.integrations.generating import rooms
from torchtpu.runtime import transfers

TOKENS = 14
CLOSE = {"rtol": 2e-3, "atol": 2e-3}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
FALCON = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_attention_heads": 4}
MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "gpt2": {},
    "bloom": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": MIXED_WINDOWS,
    "qwen3_moe": {},
    "gpt_oss": MIXED_WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": LINEAR,
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
}


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *args: made.append(1) or replay(*args))
    return made


@pytest.fixture
def small_rooms(monkeypatch):
    monkeypatch.setattr(rooms, "_SHORTEST", 8)
    monkeypatch.setattr(rooms, "_SLACK", 5)


def padded_batch(length=5):
    ids = sequences(2, length)
    ids[1, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def contents(cache):
    if hasattr(cache, "self_attention_cache"):
        return [contents(cache.self_attention_cache), contents(cache.cross_attention_cache)]
    names = ("keys", "values", "conv_states", "recurrent_states")
    states = [[getattr(layer, name, None) for name in names] for layer in cache.layers]
    return states, [int(layer.get_seq_length()) for layer in cache.layers]


def assert_as_on_the_cpu(models, inputs=None, **options):
    options = {"max_new_tokens": TOKENS, "output_logits": True} | options
    expected, actual = (
        model.generate(
            **to(model.device, inputs or padded_batch()), return_dict_in_generate=True, **options
        )
        for model in models
    )
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same(actual.logits, expected.logits, **CLOSE)
    assert_same(actual.get("hidden_states"), expected.get("hidden_states"), **CLOSE)
    assert repr(actual.cache) == repr(expected.cache)
    if "num_beams" in options:  # All beams tie at the end, and each device orders them its own way.
        inputs, plainly = to("tpu", inputs or padded_batch()), {"disable_compile": True}
        expected = models[1].generate(**inputs, return_dict_in_generate=True, **options, **plainly)
    assert_same(contents(actual.cache), contents(expected.cache), **CLOSE)
    return expected, actual


def test_a_later_call_only_replays(fused, replays):
    models = on_both(language_model("llama"))
    assert_as_on_the_cpu(models)
    replays.clear()
    assert_as_on_the_cpu(models, padded_batch(7))
    assert len(replays) == TOKENS - 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_each_kind_of_model_through_several_rooms(kind, fused, replays, small_rooms):
    with poisoned():
        assert_as_on_the_cpu(on_both(language_model(kind, **MODELS[kind])), max_new_tokens=24)
    assert len(replays) >= 12


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_static_cache_is_replayed_in_strict_without_dynamo(kind, replays, small_rooms):
    models = on_both(language_model(kind, **MODELS[kind]))
    assert_as_on_the_cpu(models, cache_implementation="static", max_new_tokens=28)
    assert len(replays) >= 20
    assert not hasattr(models[1], "_compiled_call")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_beams(kind, fused, replays):
    assert_as_on_the_cpu(on_both(language_model(kind, **MODELS[kind])), num_beams=3)
    assert replays


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"repetition_penalty": 1.5},
        {"output_hidden_states": True},
        {"prefill_chunk_size": 2},
    ],
    ids=str,
)
def test_options(options, fused, replays):
    assert_as_on_the_cpu(on_both(language_model("llama")), **options)
    assert replays


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
def test_a_model_that_fails_with_fixed_shapes_runs_as_it_is(beams, fused, replays):
    config = AutoConfig.for_model("falcon", alibi=True, num_hidden_layers=2, **FALCON)
    assert_as_on_the_cpu(on_both(AutoModelForCausalLM.from_config(config).eval()), num_beams=beams)
    assert not replays


@pytest.mark.slow
def test_in_inference_mode(fused, replays):
    models = on_both(language_model("llama"))
    with torch.inference_mode():
        assert_as_on_the_cpu(models)
    assert replays


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
def test_encoder_decoders(kind, options, fused, replays):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3}
    tokens = {"decoder_start_token_id": 1, "eos_token_id": None, "forced_eos_token_id": None}
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes, **tokens)
    models = on_both(AutoModelForSeq2SeqLM.from_config(config).eval())
    for length in (5, 7):
        replays.clear()
        with poisoned():
            assert_as_on_the_cpu(models, padded_batch(length), max_new_tokens=16, **options)
        assert replays


def test_a_returned_cache_goes_on_as_a_plain_one(fused, replays):
    models = on_both(language_model("gemma3_text", **MIXED_WINDOWS))
    firsts = assert_as_on_the_cpu(models, {"input_ids": sequences(1, 5)})
    replays.clear()
    expected, actual = (
        model.generate(first.sequences, cache=first.cache, max_new_tokens=3).tolist()
        for model, first in zip(models, firsts, strict=True)
    )
    assert actual == expected
    assert type(firsts[1].cache) is DynamicCache and not replays


def test_hooks_see_what_they_see_on_the_cpu(fused, replays):
    models, seen = on_both(language_model("llama", attn_implementation="eager")), ([], [])
    assert_as_on_the_cpu(models)
    attentions = [model.model.layers[1].self_attn for model in models]
    handles = [
        module.register_forward_hook(lambda _, __, out, own=own: own.append(out[1].cpu()))
        for module, own in zip(attentions, seen, strict=True)
    ]
    assert_as_on_the_cpu(models, max_new_tokens=5)
    assert_same(seen[1], seen[0], **CLOSE)
    replays.clear()
    handles[1].remove()
    assert_as_on_the_cpu(models)
    assert replays


def test_a_forward_that_counts_its_calls_is_not_skipped(fused, recwarn):
    models, calls = on_both(language_model("llama")), []
    norm = models[1].model.norm
    norm.forward = lambda x, original=norm.forward: calls.append(1) or original(x)
    assert_as_on_the_cpu(models)
    assert len(calls) == TOKENS
    assert not [each for each in recwarn if "replay" in str(each.message)]


def test_new_weights_are_used(fused):
    models = on_both(language_model("llama"))
    assert_as_on_the_cpu(models)
    for model in models:
        model.model.layers[0].mlp.up_proj.weight.data.neg_()
        model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight.detach())
    assert_as_on_the_cpu(models)


def test_the_model_can_still_be_copied_and_is_freed_at_once(fused, replays):
    model, before = language_model("llama").to("tpu"), torch.tpu.memory_allocated()
    model.generate(**to("tpu", padded_batch()), max_new_tokens=8)
    assert replays
    assert copy.deepcopy(model)._tpu_steps is pickle.loads(pickle.dumps(model))._tpu_steps is None
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    gc.collect()
    del model
    assert weight() is None
    assert torch.tpu.memory_allocated() < before


def test_an_interrupt_leaves_the_model_usable(fused):
    class Interrupts(StoppingCriteria):
        def __call__(self, ids, *_, **__):
            if ids.size(1) > 11:
                raise KeyboardInterrupt
            return ids[:, 0] < 0

    models = on_both(language_model("llama"))
    with pytest.raises(KeyboardInterrupt):
        models[1].generate(**to("tpu", padded_batch()), stopping_criteria=[Interrupts()])
    assert_as_on_the_cpu(models)


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True}, {"num_beams": 2}, {"streamer": mock.Mock()}],
    ids=["sampling", "beams", "streamer"],
)
def test_the_host_reads_once_for_each_token(options, fused):
    model, reads = language_model("llama").to("tpu"), []

    def download(buffer):
        reads.append(1)
        return transfers.download(buffer)

    def reads_for(tokens):
        reads.clear()
        with startup.replaced_hooks(download=download):
            model.generate(
                **to("tpu", padded_batch()), max_new_tokens=tokens, eos_token_id=99, **options
            )
        return len(reads)

    assert reads_for(11) - reads_for(7) == 4
