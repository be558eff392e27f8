"""Runs from within a copy of Transformers' `tests` package, which supplies the mixin."""

import unittest

import torch
import transformers
from transformers.testing_utils import torch_device

from .test_modeling_common import ModelTesterMixin, ids_tensor


class Tester:
    """The sizes and inputs that the mixin asks for."""

    batch_size, seq_length, is_training = 3, 7, True
    hidden_size, num_hidden_layers, num_attention_heads, vocab_size = 32, 2, 2, 99

    def __init__(self, config_class, **fields):
        names = "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
        self.config_class = config_class
        self.fields = {name: getattr(self, name) for name in names} | fields

    def get_config(self):
        # BERT's usual 512 positions would outweigh its layers, leaving no way to split it in two.
        sizes = {"intermediate_size": 32, "max_position_embeddings": 64}
        return self.config_class(pad_token_id=0, **sizes, **self.fields)

    def prepare_config_and_inputs_for_common(self):
        ids = ids_tensor([self.batch_size, self.seq_length], self.vocab_size)
        mask = torch.ones(ids.shape, dtype=torch.long, device=torch_device).tril(4)
        return self.get_config(), {"input_ids": ids, "attention_mask": mask}


class Qwen3Test(ModelTesterMixin, unittest.TestCase):
    all_model_classes = transformers.Qwen3Model, transformers.Qwen3ForCausalLM
    model_tester = Tester(transformers.Qwen3Config, num_key_value_heads=2, head_dim=16)


class Qwen3MoeTest(ModelTesterMixin, unittest.TestCase):
    all_model_classes = transformers.Qwen3MoeModel, transformers.Qwen3MoeForCausalLM
    model_tester = Tester(
        transformers.Qwen3MoeConfig,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    )


class BertTest(ModelTesterMixin, unittest.TestCase):
    all_model_classes = transformers.BertModel, transformers.BertForMaskedLM
    model_tester = Tester(transformers.BertConfig)
