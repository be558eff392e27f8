"""Models as their libraries ship them are replayed."""

import diffusers
import peft
import pytest
import torch
import transformers as hf
from torch import nn

from tests.capture.test_steps import compare, is_replayed, pytestmark  # noqa: F401
from tests.capture.test_transformers import SIZES

GROUPED = SIZES | {"num_key_value_heads": 1}


def language(model):
    def loss(x):
        ids = x[:, 0].abs().long()
        return model(input_ids=ids, attention_mask=ids < 9, labels=ids).loss

    return model, loss


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def squared(model, call=lambda model, x: model(x)):
    return model, lambda x: call(model, x).square().mean()


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


MODELS = {
    "llama": lambda: language(checkpointed(llama())),
    "lora": lambda: language(
        peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))
    ),
    "gpt2": lambda: language(
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))
    ),
    "qwen3": lambda: language(hf.Qwen3ForCausalLM(hf.Qwen3Config(**GROUPED, head_dim=8))),
    "gemma2": lambda: language(hf.Gemma2ForCausalLM(hf.Gemma2Config(**GROUPED, head_dim=8))),
    "mixtral": lambda: language(
        hf.MixtralForCausalLM(hf.MixtralConfig(**GROUPED, num_local_experts=2))
    ),
    "t5": lambda: language(
        hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=32,
                d_model=8,
                d_kv=4,
                d_ff=8,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
            )
        )
    ),
    "vit": lambda: squared(
        hf.ViTModel(hf.ViTConfig(**SIZES, image_size=8, patch_size=4, num_channels=1)),
        lambda model, x: model(x[:, None]).pooler_output,
    ),
    "unet": lambda: squared(
        diffusers.UNet2DConditionModel(
            8,
            1,
            1,
            down_block_types=["CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D"],
            block_out_channels=[8],
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=8,
            attention_head_dim=2,
        ),
        lambda model, x: model(x[:, None], x[:, 0, 0].abs(), x).sample,
    ),
    "transformer": lambda: squared(
        nn.Transformer(8, 2, 1, 1, 8, batch_first=True), lambda model, x: model(x, x)
    ),
    "lstm": lambda: squared(nn.LSTM(8, 4), lambda model, x: model(x)[0]),
    "weight norm": lambda: squared(nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 2, 3))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_is_replayed(name):
    def job(wrap):
        model, loss_of = MODELS[name]()
        optimizer = torch.optim.SGD(model.to("tpu").train().parameters(), 0.01, 0.9)

        @wrap
        def step(x):
            (loss := loss_of(x)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        *batches, last = (torch.randn(2, 8, 8).to("tpu") for _ in range(5))
        losses = [*map(step, batches)]
        assert is_replayed(lambda: losses.append(step(last))) == (wrap is torch.tpu.capture)
        return losses

    compare(job)
