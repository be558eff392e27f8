"""The programs that are timed. They know nothing of the contender beyond `Contender`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks import models

LEARNING_RATE = 1e-3


def _unchanged(function):
    return function


@dataclasses.dataclass(frozen=True)
class Contender:
    device: object
    # These wrap the model with its loss, the model alone, and the whole step.
    compile: Callable = _unchanged
    compile_model: Callable = _unchanged
    capture: Callable = _unchanged
    end_step: Callable = lambda: None


@dataclasses.dataclass(frozen=True)
class Step:
    """Calling it runs a step, and gives a number that it reads from the device."""

    contender: Contender
    start: Callable[[], torch.Tensor]

    def __call__(self):
        result = self.start()
        self.contender.end_step()
        return result.item()


def training(contender, model, loss_of, *batch, learning_rate=LEARNING_RATE):
    model.to(contender.device)
    batch = [tensor.to(contender.device) for tensor in batch]
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    compute_loss = contender.compile(functools.partial(loss_of, contender.compile_model(model)))

    @contender.capture
    def step(*batch):
        optimizer.zero_grad()
        loss = compute_loss(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return Step(contender, functools.partial(step, *batch))


def inference(contender, model, x, summarize=lambda y: y.square().mean()):
    if isinstance(model, torch.nn.Module):
        model.to(contender.device).eval()
    model = contender.compile_model(model)
    forward = contender.capture(torch.no_grad()(contender.compile(lambda x: summarize(model(x)))))
    return Step(contender, functools.partial(forward, x.to(contender.device)))


def regression(contender, model, x, y):
    return training(contender, model, lambda model, x, y: F.mse_loss(model(x), y), x, y)


def pointwise_chain(x):
    for _ in range(12):
        x = torch.tanh(x * 1.1 + 0.1) + x
    return x


def synthetic_inputs(name):
    """The model and the batch of one of the first five workloads."""
    model, shape = {
        "mlp": lambda: (models.mlp(128, 6), (32, 128)),
        "small-blocks": lambda: (models.transformer(64, 4), (4, 32, 64)),
        "large-blocks": lambda: (models.transformer(256, 4), (4, 128, 256)),
        "forward": lambda: (models.transformer(128, 12), (1, 1, 128)),
        "pointwise": lambda: (pointwise_chain, (1024, 1024)),
    }[name]()
    return model, *(torch.randn(shape) for _ in range(2 if name in TRAINED else 1))


def gpt_inputs(block=models.Block):
    return models.GPT(block=block), torch.randint(256, (4, 33))


def gpt(contender, block=models.Block):
    def loss_of(model, ids):
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    model, ids = gpt_inputs(block)
    return training(contender, model, loss_of, ids)


def smollm2(contender):
    """One token a step. The cache starts again when it is full."""
    from transformers import AutoModelForCausalLM, StaticCache

    name, length = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(contender.device)
    cache = StaticCache(model.config, max_cache_len=length)
    tokens = torch.randint(1000, (length, 1, 1)).to(contender.device)
    positions = itertools.cycle(range(length))

    def forward(model, token):
        return model(token, cache=cache).logits.max()

    compiled = contender.compile(functools.partial(forward, contender.compile_model(model)))
    later = contender.capture(compiled)

    @torch.no_grad()
    def step():
        position = next(positions)
        if position == 0:
            cache.reset()
            return forward(model, tokens[position].clone())
        return later(tokens[position].clone())

    return Step(contender, step)


def distilbert(contender):
    from transformers import AutoModelForSequenceClassification

    # Without dropout, so that contenders with different generators agree.
    model = AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased", dropout=0, attention_dropout=0, seq_classif_dropout=0
    )
    batch = torch.randint(1000, (4, 64)), torch.randint(2, (4,))

    def loss_of(model, ids, labels):
        return model(ids, labels=labels).loss

    return training(contender, model.train(), loss_of, *batch, learning_rate=2e-5)


def resnet18(contender):
    from transformers import ResNetConfig, ResNetForImageClassification

    layout = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model, images = ResNetForImageClassification(layout), torch.randn(4, 3, 224, 224)
    return inference(contender, model, images, lambda output: output.logits.square().mean())


TRAINED = ("mlp", "small-blocks", "large-blocks")
SYNTHETIC = (*TRAINED, "forward", "pointwise")
REAL = {"smollm2": smollm2, "distilbert": distilbert, "resnet18": resnet18}
SMALL_GPTS = {"gpt": gpt, "plain-gpt": functools.partial(gpt, block=models.PlainBlock)}
HOST_BOUND = ("gpt", "smollm2")
IN_JAX = (*SYNTHETIC, "gpt")
NAMES = (*REAL, *SMALL_GPTS, *SYNTHETIC)


def build(name, contender):
    torch.manual_seed(0)
    if name in SYNTHETIC:
        return (regression if name in TRAINED else inference)(contender, *synthetic_inputs(name))
    return (SMALL_GPTS | REAL)[name](contender)
