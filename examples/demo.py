"""Trains a digit classifier on `tpu` in each eager mode, then has SmolLM2 answer a question."""

import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torchtpu  # noqa: F401

BATCH, TRAINING_IMAGES, EPOCHS = 64, 1536, 5
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(images, labels):
    """Returns the median seconds for a step of the last epoch."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(72, 64), nn.ReLU(), nn.Linear(64, 10)),
    ).to("tpu")
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for epoch in range(1, EPOCHS + 1):
        seconds = []
        for first in range(0, TRAINING_IMAGES, BATCH):
            start, batch = time.perf_counter(), slice(first, first + BATCH)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            last_loss = loss.item()
            seconds.append(time.perf_counter() - start)
        torch.tpu.wait_for_compiles()
        print(f"  epoch {epoch}/{EPOCHS}: loss {last_loss:.3f}", flush=True)
    guesses = model.eval()(images[TRAINING_IMAGES:]).argmax(1)
    print(f"  held-out accuracy: {(guesses == labels[TRAINING_IMAGES:]).float().mean():.1%}")
    return statistics.median(seconds)


def chat(question):
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, device_map="tpu", dtype="float32")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    print(f"> {question}")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt.to("tpu"), max_new_tokens=32, do_sample=False, streamer=streamer)


def main():
    print(f"Device: {torch.tpu.get_device_name()}")
    digits = load_digits()  # The UCI handwritten digits, by E. Alpaydin and C. Kaynak.
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device="tpu")
    labels = torch.tensor(digits.target, device="tpu")
    seconds = {}
    for mode in torch.tpu.EagerMode:
        print(f"\nTraining on handwritten digits, in {mode} mode")
        with torch.tpu.set_eager_mode(mode):
            seconds[mode] = train(images, labels)

    print(f"\nGenerating with {LANGUAGE_MODEL}")
    with torch.tpu.set_eager_mode("fused"):
        chat("What is the capital of France?")

    print(f"\nTime per training step on {torch.tpu.get_device_name()}:")
    for mode, step in seconds.items():
        print(f"  {mode:>6}: {step * 1e3:.2f} ms")
    print(f"Host fallbacks: {sum(torch.tpu.stats()['host_fallbacks'].values())}")


if __name__ == "__main__":
    main()
