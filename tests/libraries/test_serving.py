"""Transformers' continuous batching on our pool, against `generate` on the CPU."""

import math
import os
import random
import string
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from benchmarks.server import serving
from tests.graph.test_direct_indexing import executables
from tests.helpers import assert_same, bounds, on_both
from tests.libraries.test_replayed_generate import MODELS
from tests.libraries.tiny import VOCABULARY, language_model
from torchtpu.integrations.serving import pool
from torchtpu.integrations.serving.steps import Step

__all__ = ["executables"]


def greedy(tokens=6, **options):
    options = {"do_sample": False, "eos_token_id": -1, "pad_token_id": 0} | options
    return GenerationConfig(max_new_tokens=tokens, **options)


def prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(2, VOCABULARY), k=length) for length in lengths]


def one_by_one(model, given, tokens=6):
    ids = (torch.tensor([prompt]) for prompt in given)
    return [model.generate(x, max_new_tokens=tokens)[0, x.size(1) :].tolist() for x in ids]


def in_batches(model, given, generation=None, **options):
    batching = ContinuousBatchingConfig(**options)
    return [*model.generate_batch(given, generation or greedy(), batching).values()]


def tokens_of(outputs):
    return [output.generated_tokens for output in outputs]


def finished(manager, count):
    results = [manager.get_result(timeout=120) for _ in range(count)]
    return {result.request_id: result for result in results}


@pytest.fixture
def forwards(monkeypatch):
    """The steps whose Python has run."""
    made, compute = [], Step._compute
    monkeypatch.setattr(Step, "_compute", lambda *args: made.append(1) or compute(*args))
    return made


def test_default_settings_capture_each_bucket_once(forwards):
    (original, model), given = on_both(language_model("llama")), prompts(3, 9, 1)
    assert tokens_of(in_batches(model, given, greedy(20))) == one_by_one(original, given, 20)
    assert 1 <= len(forwards) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma3_text", "qwen3_moe", "gpt_oss"])
def test_each_kind_of_model_in_chunks_and_pages(kind, forwards):
    (original, model), given = on_both(language_model(kind, **MODELS[kind])), prompts(3, 21, 1, 9)
    outputs = in_batches(model, given, page_size=4, max_batch_tokens=8)
    assert tokens_of(outputs) == one_by_one(original, given)
    assert len(forwards) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_by_xlas_figures_no_step_copies_the_pool(dtype, executables):
    (original, model), given = on_both(language_model("llama").to(dtype)), prompts(3, 9)
    outputs = in_batches(model, given, greedy(2), num_blocks=1024)
    assert tokens_of(outputs) == one_by_one(original, given, 2)
    pool_bytes = 1024 * 256 * 2 * 32 * dtype.itemsize
    assert (
        max(each.get_compiled_memory_stats().temp_size_in_bytes for each in executables)
        < pool_bytes / 20
    )


@pytest.mark.slow
def test_a_pool_in_the_shape_that_a_tpu_gets(monkeypatch):
    monkeypatch.setattr(pool, "platform", lambda: "tpu")
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48}
    (original, model), given = on_both(language_model("llama", **heads)), prompts(3, 9)
    assert tokens_of(in_batches(model, given)) == one_by_one(original, given)


@pytest.mark.slow
def test_latent_attention_keeps_transformers_own_cache(forwards):
    ranks = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    dense = language_model("deepseek_v3", **ranks, v_head_dim=8, num_key_value_heads=4)
    (original, model), given = on_both(dense), prompts(3, 9)
    assert tokens_of(in_batches(model, given, num_blocks=4)) == one_by_one(original, given)
    assert not forwards


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"use_async_batching": False}, {"use_cuda_graph": False}, {"cpu_offload_space": 0.01}],
    ids=str,
)
def test_a_pool_too_small_for_all_at_once_with_shared_prefixes(options):
    original, model = on_both(language_model("llama"))
    given = [prompts(9)[0] + own for own in prompts(1, 5, 2, 7, 3, 4, seed=1)]
    outputs = in_batches(model, given, greedy(12), page_size=4, num_blocks=12, **options)
    assert tokens_of(outputs) == one_by_one(original, given, 12)


@pytest.mark.slow
def test_forks_and_log_probabilities():
    models, given = on_both(language_model("llama")), prompts(6, 1, 11)
    sampling = greedy(do_sample=True, top_k=1, num_return_sequences=2)
    twice = [each for each in one_by_one(models[0], given) for _ in range(2)]
    assert tokens_of(in_batches(models[1], given, sampling, page_size=4)) == twice
    options = {"return_logprobs": True, "num_blocks": 8, "max_batch_tokens": 32}
    expected, actual = ([x.logprobs for x in in_batches(m, given, **options)] for m in models)
    assert_same(actual, expected, rtol=1e-3, atol=1e-3)


def test_bad_requests_harm_no_other():
    original, model = on_both(language_model("gpt2", n_positions=24, tie_word_embeddings=False))
    with torch.no_grad():
        model.get_input_embeddings().weight[1] = math.nan
        for each in (original, model):
            each.lm_head.weight[1] = 0
    good = prompts(5, 9, 2)
    bad = {
        "NaN": [5, 6, 7, 8, 9, 1, 4],
        "outside 0 to 63": [3, VOCABULARY],
        "empty": [],
        "at most 24 tokens": prompts(24)[0],
        "filled the KV cache": prompts(22)[0],
    }
    batching = ContinuousBatchingConfig(
        page_size=4, max_batch_tokens=8, num_blocks=40, per_request_processors=True
    )
    sampling = greedy(do_sample=True, top_k=1, temperature=0.5)
    with model.continuous_batching_context_manager(
        sampling, continuous_batching_config=batching
    ) as manager:
        for round in range(2):  # The second reuses the pages of the first.
            for words, prompt in bad.items():
                manager.add_request(prompt, words)
            manager.add_request(good[0], "infinite", temperature=0.0)
            manager.add_request(good[0], "overflow", top_k=2**40)
            names = [manager.add_request(prompt) for prompt in good]
            results = finished(manager, len(bad) + 2 + len(good))
            assert tokens_of(map(results.pop, names)) == one_by_one(original, good), round
            assert all(words in result.error for words, result in results.items()), results


def test_cancelled_requests_harm_no_other():
    (original, model), given = on_both(language_model("llama")), prompts(5, 9)
    batching = ContinuousBatchingConfig(page_size=4, max_batch_tokens=8, num_blocks=99)
    with model.continuous_batching_context_manager(
        greedy(), continuous_batching_config=batching
    ) as manager:
        processor, update = manager.batch_processor, manager.batch_processor.update_batch

        def cancel_at_the_end_of_a_page():
            update()
            for name, state in processor.scheduler.active_requests.items():
                if name.startswith("cancelled") and state.position_offset == 8:
                    manager.cancel_request(name)

        processor.update_batch = cancel_at_the_end_of_a_page
        manager.add_request(prompts(3, seed=2)[0], "cancelled", max_new_tokens=99)
        names = [manager.add_request(prompt, max_new_tokens=20) for prompt in given]
        assert tokens_of(map(finished(manager, 2).get, names)) == one_by_one(original, given, 20)


@pytest.mark.slow
def test_nothing_compiles_after_the_warm_up(capsys, forwards):
    original, model = on_both(language_model("llama"))
    given = prompts(*random.Random(0).choices(range(1, 400), k=30))
    with model.continuous_batching_context_manager(greedy()) as manager:
        assert "warming up" in capsys.readouterr().err
        assert torch.tpu.memory_allocated() < torch.tpu.mem_get_info()[1] / 8
        torch.tpu.reset_stats()
        forwards.clear()
        names = [manager.add_request(prompt) for prompt in given]
        results = finished(manager, len(given))
        assert (torch.tpu.stats().compiles, torch.tpu.stats().disk_hits, forwards) == (0, 0, [])
    assert tokens_of(map(results.get, names)) == one_by_one(original, given)


@pytest.mark.slow
def test_a_pause_that_releases_the_pool_and_changes_the_weights():
    (original, model), given = on_both(language_model("llama")), prompts(9)
    batching = ContinuousBatchingConfig(page_size=4, max_batch_tokens=8, num_blocks=20)
    with model.continuous_batching_context_manager(
        greedy(), continuous_batching_config=batching
    ) as manager:
        for _ in range(2):
            name = manager.add_request(given[0])
            assert [finished(manager, 1)[name].generated_tokens] == one_by_one(original, given)
            with manager.pause(release_memory=True), torch.no_grad():
                for each in (original, model):
                    each.lm_head.weight.neg_()


@pytest.mark.slow
@pytest.mark.parametrize("replays", [True, False])
def test_the_pool_is_never_padded_although_its_size_varies(replays, monkeypatch):
    def launch(step, model, original=Step.launch):
        results = original(step, model)
        padded.extend(bounds(step._pool.pages))
        return results

    (original, model), given, padded = on_both(language_model("llama")), prompts(9), []
    monkeypatch.setattr(Step, "launch", launch)
    for blocks in (20, 25, 30, 35):
        batching = ContinuousBatchingConfig(
            page_size=4, max_batch_tokens=8, num_blocks=blocks, use_cuda_graph=replays
        )
        with model.continuous_batching_context_manager(
            greedy(), continuous_batching_config=batching
        ) as manager:
            padded.extend(bounds(manager.batch_processor.cache.pages))
            manager.add_request(given[0])
            assert tokens_of(finished(manager, 1).values()) == one_by_one(original, given)
    assert not any(padded)


@pytest.mark.slow
def test_the_pool_is_sized_from_the_devices_memory():
    model = language_model("llama").to("tpu")
    share, before = torch.tpu.mem_get_info()[1] * 0.02 / 16, torch.tpu.memory_allocated()
    batching = ContinuousBatchingConfig(max_memory_percent=0.02, max_batch_tokens=8)
    with model.continuous_batching_context_manager(greedy(), continuous_batching_config=batching):
        assert share * 0.8 < torch.tpu.memory_allocated() - before < share
    assert torch.tpu.memory_allocated() - before < share / 100


@pytest.mark.slow
def test_a_server_and_another_that_starts_from_its_exported_cache(tmp_path):
    """Through `transformers serve` and OpenAI's client."""
    model, folder, questions = chat_model(tmp_path / "model"), tmp_path / "model", ["a b c", "d"]
    options = folder, "--device", "tpu", "--cb-max-batch-tokens", "16"
    first, second = ({"TORCH_TPU_CACHE_DIR": str(tmp_path / name)} for name in "ab")
    with serving(*map(str, options), **first) as server:
        before = server.programs()
        with pytest.raises(openai.BadRequestError):
            server.chat("a " * 40000, 4)
        assert server.under_load(questions, 4)["texts"] == [*map(model, questions)]
        assert server.programs() == before > 0
    command, archive = (
        [Path(sys.executable).with_name("torchtpu"), "cache"],
        str(tmp_path / "archive"),
    )
    subprocess.run([*command, "export", archive], env=os.environ | first, check=True)
    subprocess.run([*command, "import", archive], env=os.environ | second, check=True)
    with serving(*map(str, options), **second) as server:
        assert server.programs("compile") == 0 < server.programs("load")


def chat_model(folder):
    """Saves one, and gives a function from a question to the CPU's answer."""
    model, tokenizer = language_model("llama"), letters()
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: tokenizer.decode(one_by_one(model, [tokenizer(text).input_ids], 4)[0])


def letters():
    words = ["<pad>", "<end>", *string.ascii_letters, *string.digits]
    inner = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<end>")


@pytest.mark.slow
def test_grpo_takes_its_rollouts_from_the_present_weights(tmp_path, forwards):
    model, tokenizer, agreed = language_model("llama"), letters(), []

    def reward(prompts, completion_ids, **_):
        on_cpu = language_model("llama")
        on_cpu.load_state_dict(model.state_dict())
        expected = one_by_one(on_cpu, tokenizer(prompts).input_ids, 4)
        agreed.extend(
            own == other[: len(own)] for own, other in zip(completion_ids, expected, strict=True)
        )
        return [float(n % 2) for n in range(len(prompts))]

    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    settings |= {
        "max_steps": 3,
        "top_k": 1,
        "learning_rate": 0.1,
        "weight_decay": 3.0,
        "bf16": False,
    }
    arguments = GRPOConfig(
        tmp_path, use_transformers_continuous_batching=True, report_to="none", **settings
    )
    data = Dataset.from_dict({"prompt": ["a b c", "d e", "f", "g h i j"]})
    GRPOTrainer(model, reward, arguments, data, processing_class=tokenizer).train()
    assert agreed == [True] * 6
    assert 3 <= len(forwards) <= 6
