"""Random training loops with one bad index, which is caught. All state must end as on the CPU."""

import copy
import dataclasses
import functools
import random

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH, CLASSES, STEPS = 6, 4, 5, 9
WAYS = ("debug", "strict", "fused", "compiled", "captured")

# Each gets the model, activations and an index.
LOOKUPS = {
    "embedding": lambda m, x, i: x + m.table(i),
    "index": lambda m, x, i: x + m.table.weight[i],
    "gather": lambda m, x, i: x * m.table.weight[:, 0].gather(0, i)[:, None].cos(),
    "index_select": lambda m, x, i: x - x.index_select(0, i) / 2,
    "one_hot": lambda m, x, i: x + x.new_zeros(ROWS, CLASSES).scatter(1, i[:, None], 1)[:, 1:],
    "unused": lambda m, x, i: (m.found.copy_(m.found[i].sum() / 9 + 1), x)[1],
}
# Each gets a buffer of its own, and activations.
WRITES = {
    "in place": lambda b, x: b.mul_(0.5).add_(x),
    "slice": lambda b, x: b[1:3, ::2].add_(x[:2, :2]),
    "copy": lambda b, x: b.copy_(x),
    "fill": lambda b, x: b.fill_(3),
    "transposed": lambda b, x: b.t()[1].sub_(x[:, 0]),
    "by index": lambda b, x: b.index_add_(0, torch.arange(2, device=b.device), x[:2]),
    "count": lambda b, x: b.add_(1),
}
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.5),
    "single": functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3, foreach=False),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2),
}


@dataclasses.dataclass(frozen=True)
class Loop:
    seed: int
    layers: tuple[str, ...]
    optimizer: str
    # Where the gradients are cleared, and whether they then keep their memory.
    clears_first: bool
    keeps_gradients: bool
    # The step, and which of its indices is bad: a layer's, the labels, or those of the two metrics.
    bad_step: int
    bad_place: int


def generate(seed):
    chance = random.Random(seed)
    layers = [*chance.sample([*LOOKUPS], 2), *chance.sample([*WRITES], 3), "norm", "linear"]
    chance.shuffle(layers)
    places = [at for at, name in enumerate(layers) if name in LOOKUPS] * 2
    places += [len(layers), len(layers), len(layers) + 1, len(layers) + 2]
    choices = chance.choice([*OPTIMIZERS]), chance.random() < 0.5, chance.random() < 0.4
    return Loop(seed, (*layers,), *choices, chance.randrange(STEPS - 2), chance.choice(places))


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.table, self.norm = nn.Embedding(CLASSES, WIDTH), nn.BatchNorm1d(WIDTH)
        self.linear, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.register_buffer("found", torch.ones(CLASSES))
        self.register_buffer("metrics", torch.zeros(2, WIDTH))
        for at, name in enumerate(layers):
            if name in WRITES:
                start = torch.tensor(0) if name == "count" else torch.randn(ROWS, WIDTH)
                self.register_buffer(f"buffer{at}", start)

    def forward(self, x, indices):
        for at, name in enumerate(self.layers):
            if name in LOOKUPS:
                x = LOOKUPS[name](self, x, indices[at])
            elif name in WRITES:
                WRITES[name](getattr(self, f"buffer{at}"), x.detach())
            else:
                x = getattr(self, name)(x).tanh()
        return F.cross_entropy(self.head(x), indices[len(self.layers)])


def _train(loop, model, device, way):
    """The state at the end, and which steps raised."""
    optimizer = OPTIMIZERS[loop.optimizer](model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    forward = torch.compile(model) if way == "compiled" else model
    clear = functools.partial(optimizer.zero_grad, not loop.keeps_gradients)

    def step(x, indices):
        if loop.clears_first:
            clear()
        loss = forward(x, indices)
        loss.backward()
        model.metrics[0].add_(x[indices[-2]].sum(0))
        optimizer.step()
        scheduler.step()
        if not loop.clears_first:
            clear()
        model.metrics[1].add_(x[indices[-1]].sum(0))
        return loss.detach()

    run = torch.tpu.capture(step) if way == "captured" else step
    generator, losses = torch.Generator().manual_seed(loop.seed), []
    for number in range(STEPS):
        x = torch.randn(ROWS, WIDTH, generator=generator)
        indices = torch.randint(CLASSES, (len(loop.layers) + 3, ROWS), generator=generator)
        if number == loop.bad_step:
            indices[loop.bad_place, 2] = 99
        try:
            losses.append(run(x.to(device), [row.to(device) for row in indices]).item())
        except (IndexError, RuntimeError) as error:
            assert any(word in str(error) for word in ("of range", "of bounds")), error
            losses.append(None)
            clear()
        if way == "fused":
            torch.tpu.wait_for_compiles()
    state = model.state_dict(), optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]
    return *state, scheduler.last_epoch, losses


def check(loop, ways=WAYS):
    torch.manual_seed(loop.seed)
    model = Model(loop.layers)
    expected = _train(loop, copy.deepcopy(model), "cpu", "plain")
    assert [at for at, loss in enumerate(expected[-1]) if loss is None] == [loop.bad_step]
    for way in ways:
        torch.compiler.reset()
        with torch.tpu.set_eager_mode(way if way in WAYS[:3] else "strict"):
            actual = _train(loop, copy.deepcopy(model).to("tpu"), "tpu", way)
        limits = {"rtol": 1e-3, "atol": 1e-3, "check_device": False}
        torch.testing.assert_close(actual, expected, msg=f"{way}: {{}}\n{loop}".format, **limits)
