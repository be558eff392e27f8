"""Whole jobs as users write them. `python -m benchmarks.jobs NAME DEVICE` times one.

Each function reads its model and data, and returns the work to time. That starts with the move to
the device, and returns what the CPU must agree with, or None if it draws random numbers there.
"""

import functools
import json
import random
import sys
import tempfile
import time

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import rnn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The history of the printing press",
    "My favourite thing to cook on a cold evening is",
    "Why is the sky blue?",
    "A short list of rivers in Europe:",
]


def _smollm2(**changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(SMOLLM2, dtype=torch.float32, **changes), tokenizer


def _sentence(shortest, longest):
    return " ".join(random.choices(" ".join(PROMPTS).split(), k=random.randint(shortest, longest)))


def _training_options(device, steps):
    return {
        "output_dir": tempfile.mkdtemp(),
        "use_cpu": device == "cpu",
        "max_steps": steps,
        "per_device_train_batch_size": 4,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def sft():
    import peft
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = _smollm2(num_hidden_layers=3)
    data = Dataset.from_dict({"text": [_sentence(20, 90) for _ in range(48)]})

    def work(device):
        trainer = SFTTrainer(
            model,
            SFTConfig(**_training_options(device, 12)),
            train_dataset=data,
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        )
        return [trainer.train().training_loss]

    return work


def grpo():
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer = _smollm2(num_hidden_layers=2)
    data = Dataset.from_dict({"prompt": [_sentence(4, 14) for _ in range(8)]})

    def length(completions, **_):
        return [float(len(text)) for text in completions]

    def work(device):
        options = _training_options(device, 5) | {"num_generations": 4, "max_completion_length": 16}
        trainer = GRPOTrainer(model, length, GRPOConfig(**options), data, None, tokenizer)
        trainer.train()

    return work


def _generation(prompts, **options):
    model, tokenizer = _smollm2()
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)

    def work(device):
        lengths = {"min_new_tokens": 32, "max_new_tokens": 32}
        tokens = model.to(device).generate(**inputs.to(device), **lengths, **options)
        tokens = tokens.flatten().tolist()
        return None if options["do_sample"] else tokens

    return work


def generate_batch():
    model, tokenizer = _smollm2(num_hidden_layers=2)
    inputs = tokenizer(PROMPTS).input_ids
    lengths = transformers.GenerationConfig(max_new_tokens=16, do_sample=False, eos_token_id=-1)

    def work(device):
        # Left to itself, the CPU's engine takes most of the host's memory.
        small = {"num_blocks": 8, "max_batch_tokens": 64} if device == "cpu" else {}
        batching = transformers.ContinuousBatchingConfig(**small)
        outputs = model.to(device).generate_batch(inputs, lengths, batching, progress_bar=False)
        return [token for output in outputs.values() for token in output.generated_tokens]

    return work


def whisper():
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    tone = np.sin(np.linspace(0, 40, 16000) ** 2)
    audio = transformers.AutoProcessor.from_pretrained(name)(tone, sampling_rate=16000)
    features = torch.tensor(np.array(audio.input_features))

    def work(device):
        options = {"language": "en", "min_new_tokens": 24, "max_new_tokens": 24}
        return model.to(device).generate(features.to(device), **options).flatten().tolist()

    return work


def minilm():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    sentences = [_sentence(4, 60) for _ in range(512)]
    return lambda device: np.abs(model.to(device).encode(sentences)).mean(0)[:8].tolist()


def ddim():
    from diffusers import DDIMPipeline

    pipeline = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    options = {"batch_size": 4, "num_inference_steps": 5, "output_type": "np"}

    def work(device):
        images = pipeline.to(device)(generator=torch.Generator().manual_seed(0), **options).images
        return images.mean((1, 2, 3)).tolist()

    return work


def _training(model, batches, loss_of, rate=0.01):
    """`loss_of(device, *batch)` moves its batch to the device."""

    def work(device):
        optimizer, losses = torch.optim.SGD(model.to(device).parameters(), rate), []
        for batch in batches:
            loss = loss_of(device, *batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return work


def packed_lstm():
    words, tags = nn.Embedding(5000, 128), nn.Linear(256, 17)
    lstm = nn.LSTM(128, 128, 2, batch_first=True, bidirectional=True)

    def batch():
        sentences = [torch.randint(5000, (random.randint(5, 60),)) for _ in range(16)]
        labels = rnn.pad_sequence([ids % 17 for ids in sentences], True, -100)
        return rnn.pad_sequence(sentences, True), [*map(len, sentences)], labels

    def loss_of(device, ids, lengths, labels):
        packed = rnn.pack_padded_sequence(words(ids.to(device)), lengths, True, False)
        states, _ = rnn.pad_packed_sequence(lstm(packed)[0], True)
        return F.cross_entropy(tags(states).flatten(0, 1), labels.to(device).flatten())

    return _training(nn.ModuleList([words, lstm, tags]), [batch() for _ in range(20)], loss_of)


class _GraphAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.message, self.score = nn.Linear(width, width), nn.Linear(2 * width, 1)

    def forward(self, x, source, target):
        h = self.message(x)
        scores = F.leaky_relu(self.score(torch.cat([h[source], h[target]], 1)))[:, 0]
        zeros = x.new_zeros(len(x))
        peaks = zeros.scatter_reduce(0, target, scores.detach(), "amax", include_self=False)
        shares = (scores - peaks[target]).exp()
        shares = shares / zeros.index_add(0, target, shares)[target]
        return x.index_add(0, target, shares[:, None] * h[source]).relu()


def gnn():
    atoms, head = nn.Embedding(20, 64), nn.Linear(64, 2)
    layers = nn.ModuleList(_GraphAttention(64) for _ in range(3))

    def batch():
        sizes = torch.randint(10, 40, (32,))
        starts = sizes.cumsum(0) - sizes
        pairs = zip(sizes.tolist(), starts.tolist(), strict=True)
        edges = torch.cat([start + torch.randint(n, (2, 4 * n)) for n, start in pairs], 1)
        graph = torch.repeat_interleave(sizes)
        return torch.randint(20, graph.shape), edges, graph, sizes % 2

    def loss_of(device, *batch):
        kinds, edges, graph, labels = (tensor.to(device) for tensor in batch)
        x = atoms(kinds)
        for layer in layers:
            x = layer(x, *edges)
        sums = x.new_zeros(len(labels), 64).index_add(0, graph, x)
        return F.cross_entropy(head(sums / torch.bincount(graph)[:, None]), labels)

    return _training(nn.ModuleList([atoms, layers, head]), [batch() for _ in range(60)], loss_of)


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 64], depths=[1, 1, 1], out_features=["stage3"]
    )
    layers = {"encoder_layers": 2, "decoder_layers": 2}
    widths = {"d_model": 64, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
    config = transformers.DetrConfig(
        backbone_config=backbone, num_queries=25, num_labels=10, dropout=0.0, **layers, **widths
    )
    model = transformers.DetrForObjectDetection(config).train()

    def target(count):
        boxes = 0.2 + 0.4 * torch.rand(count, 4)
        return {"class_labels": torch.randint(10, (count,)), "boxes": boxes}

    def batch():
        return torch.randn(4, 3, 128, 128), [target(random.randint(1, 12)) for _ in range(4)]

    def loss_of(device, images, targets):
        labels = [{name: x.to(device) for name, x in each.items()} for each in targets]
        return model(images.to(device), labels=labels).loss

    return _training(model, [batch() for _ in range(30)], loss_of, 1e-5)


JOBS = {
    "sft": sft,
    "grpo": grpo,
    "sampling": functools.partial(_generation, PROMPTS, do_sample=True, top_p=0.9),
    "beams": functools.partial(_generation, PROMPTS[:1], do_sample=False, num_beams=4),
    "generate_batch": generate_batch,
    "whisper": whisper,
    "minilm": minilm,
    "ddim": ddim,
    "packed_lstm": packed_lstm,
    "gnn": gnn,
    "detr": detr,
}


def timed(name, device, seed="0"):
    if device == "tpu":
        import torchtpu  # noqa: F401
    random.seed(seed), torch.manual_seed(0)
    work = JOBS[name]()
    wall, cpu = time.perf_counter(), time.process_time()
    figures = {"results": work(device)}
    if device == "tpu":
        torch.tpu.wait_for_compiles()
        figures["compiles"] = torch.tpu.stats().compiles
    return figures | {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


if __name__ == "__main__":
    print("\n" + json.dumps(timed(*sys.argv[1:])))
