"""Small Transformers models with seeded random weights, and a way to train them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

VOCABULARY = 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def language_model(kind="qwen3", **fields):
    torch.manual_seed(0)
    fields = SIZES | (EXPERTS if "moe" in kind else {}) | {"initializer_range": 0.2} | fields
    config = AutoConfig.for_model(kind, pad_token_id=0, eos_token_id=None, **fields)
    return AutoModelForCausalLM.from_config(config).eval()


def sequences(count, length=8):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, VOCABULARY, (count, length), generator=generator)


def trainer_for(model, folder, **options):
    """`use_cpu` is among the options."""
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = [{"input_ids": row, "labels": row} for row in sequences(32)]
    return Trainer(model, TrainingArguments(str(folder), **defaults | options), train_dataset=data)


def losses_of(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
