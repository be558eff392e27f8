"""`torch.tpu.capture` gives the results of the function that it wraps."""

import copy
import functools
import gc
import random
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from benchmarks.models import GPT, mlp
from tests.helpers import assert_same, compiles_of

pytestmark = pytest.mark.filterwarnings("error:The captured step")
CLOSE = {"atol": 1e-5, "rtol": 1e-4}


def is_replayed(call):
    """Whether the call is one op, and so ran none of its Python."""
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    call()
    return torch.tpu.stats().ops == 1


def compare(job, **tolerances):
    """Runs `job(wrap)` with and without capture, from the same seeds."""
    results = []
    for wrap in (lambda step: step, torch.tpu.capture):
        torch.manual_seed(0)
        random.seed(0)
        results.append(job(wrap))
    assert_same(*reversed(results), **(CLOSE | tolerances))


def batch(rows=4):
    return torch.randn(rows, 8).to("tpu")


def training(model, optimizer, scheduler=None):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        if scheduler:
            scheduler.step()
        return loss

    return step


OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    "adam": optim.Adam,
    "adam one by one": functools.partial(optim.Adam, foreach=False, amsgrad=True),
    "adamw": optim.AdamW,
    "adamw fused": functools.partial(optim.AdamW, fused=True),
    "adamw capturable": functools.partial(optim.AdamW, capturable=True),
    "adamw with a tensor": lambda p, lr: optim.AdamW(p, torch.tensor(lr), foreach=False),
    **{name: getattr(optim, name) for name in ("RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers_follow_their_schedule(name):
    def job(wrap):
        model = mlp(8, 1).to("tpu")
        optimizer = OPTIMIZERS[name](model.parameters(), lr=0.05)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
        step = wrap(training(model, optimizer, scheduler))
        losses = [step(batch()) for _ in range(12)]
        assert is_replayed(functools.partial(step, batch())) == (wrap is torch.tpu.capture)
        grads = [weight.grad for weight in model.parameters()]
        state = optimizer.state_dict()["state"]
        return losses, model.state_dict(), grads, state, scheduler.get_last_lr()

    compare(job)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("schedule", ["steps", "one cycle", "groups"])
def test_schedules_that_change_late_or_change_more(schedule, inside):
    def job(wrap):
        model = mlp(8, 1).to("tpu")
        optimizer = optim.AdamW([{"params": [weight]} for weight in model.parameters()], 0.05)
        scheduler = {
            "steps": lambda: lr_scheduler.StepLR(optimizer, 6),
            "one cycle": lambda: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
            "groups": lambda: lr_scheduler.LambdaLR(
                optimizer, [lambda t: min(t, 8) / 8, lambda t: t / 8]
            ),
        }[schedule]()
        step = wrap(training(model, optimizer, scheduler if inside else None))
        for _ in range(14):
            step(batch())
            if not inside:
                scheduler.step()
        assert is_replayed(functools.partial(step, batch())) == (wrap is torch.tpu.capture)
        return model.state_dict(), scheduler.last_epoch

    compare(job)


@pytest.mark.parametrize("mode", ["strict", "fused"])
def test_a_model_with_dropout_batch_norm_and_autocast(mode):
    def job(wrap):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to("tpu")
        optimizer = optim.SGD(model.parameters(), 0.1)
        model.forward = torch.autocast("tpu")(model.forward)
        step = wrap(training(model, optimizer))
        return [step(batch()) for _ in range(6)], model.state_dict(), torch.rand(2, device="tpu")

    with torch.tpu.set_eager_mode(mode):
        compare(job, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_compiled_model_within_the_step(is_checkpointed):
    def job(wrap):
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).to("tpu")
        if is_checkpointed:
            model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False)
        step = wrap(training(torch.compile(model), optim.Adam(model.parameters(), 0.1)))
        losses = [step(batch()) for _ in range(5)]
        assert is_replayed(functools.partial(step, batch())) == (wrap is torch.tpu.capture)
        return losses

    compare(job)


def test_two_optimizers_a_closure_a_chain_of_schedules_and_a_gradient_scaler():
    def job(wrap):
        first, second = mlp(8, 1).to("tpu"), mlp(8, 1).to("tpu")
        adam, sgd = optim.Adam(first.parameters(), 0.1, fused=True), optim.SGD(second.parameters())
        phases = [lr_scheduler.LinearLR(sgd, total_iters=6), lr_scheduler.ExponentialLR(sgd, 0.5)]
        scheduler = lr_scheduler.SequentialLR(sgd, phases, [6])
        scaler = torch.amp.GradScaler("tpu", growth_interval=3)

        @wrap
        def step(x):
            adam.zero_grad(set_to_none=False)
            scaler.scale(first(x).abs().mean()).backward()
            scaler.step(adam)
            scaler.update()
            sgd.zero_grad()
            sgd.step(lambda: (second(x).square().sum() * 10).backward())
            scheduler.step()

        for _ in range(10):
            step(batch())
        assert is_replayed(functools.partial(step, batch())) == (wrap is torch.tpu.capture)
        return first.state_dict(), second.state_dict(), scaler.get_scale()

    compare(job)


def test_an_optimizer_that_reads_the_device_runs_its_python():
    def job(wrap):
        model = mlp(8, 1).to("tpu")
        step = wrap(training(model, optim.ASGD(model.parameters())))
        return [step(batch()) for _ in range(6)], model.state_dict()

    with pytest.warns(UserWarning, match="cannot be replayed, since it needs the host"):
        compare(job)


def test_lengths_within_a_bucket_share_a_program():
    def job(wrap):
        model = GPT(vocabulary=16, width=8, layers=1).to("tpu")
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(ids):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            return loss / ids.size(1)

        def run(*lengths):
            losses.extend(step(torch.randint(16, (2, n)).to("tpu")) for n in lengths)

        losses = []
        run(20, 22, 25)
        compiles = compiles_of(run, 27, 19, 31, 19, 27, 19, 27, 20)
        assert compiles == 0 or wrap is not torch.tpu.capture
        return losses

    compare(job)


def test_a_shape_is_recorded_once_in_a_known_bucket():
    def job(wrap):
        model = GPT(vocabulary=16, width=8, layers=1).to("tpu")
        optimizer = optim.AdamW(model.parameters())
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step(ids):
            optimizer.zero_grad()
            loss = model(ids).square().sum() / ids.size(1)
            loss.backward()
            optimizer.step()
            scheduler.step()
            return loss

        def run(length):
            ids = torch.randint(16, (2, length)).to("tpu")
            return is_replayed(lambda: losses.append(step(ids)))

        losses = []
        for length in (20, 22, 22, 22, 22):
            run(length)
        replayed = [*map(run, (27, 19, 27, 19, 27, 19, 27))]
        assert replayed[4:] == [wrap is torch.tpu.capture] * 3
        return losses

    compare(job)


def test_a_shape_that_runs_other_python_needs_its_own_proof():
    @torch.tpu.capture
    def step(ids):
        return ids * (max(2, 3) if ids.size(1) == 27 else 3)

    def replays(length):
        ids = torch.ones(2, length, dtype=torch.long).to("tpu")
        return [is_replayed(lambda: step(ids)) for _ in range(5)]

    replays(20)
    assert [replays(25).index(True), replays(27).index(True)] == [2, 3]


def test_arguments_of_every_kind():
    def job(wrap):
        @wrap
        def step(data, *, scale, total):
            total.add_(data["x"].to("tpu").sum(0) * scale)
            return {"rows": [data["x"].to("tpu") * 2, data["y"]], "name": "out"}

        dataset, totals, results = batch(40), torch.zeros(2, 8, device="tpu"), []
        for at in range(10):
            x = dataset[at * 4 : at * 4 + 4] if at % 3 else torch.randn(4, 8)
            result = step({"x": x, "y": batch()}, scale=1 + (at > 4), total=totals[at % 2])
            assert result.pop("name") == "out"
            results.append(result)
        return results, totals

    compare(job)


def test_arguments_that_share_a_storage_only_in_some_calls():
    def job(wrap):
        bias = batch()

        @wrap
        def step(x, y):
            return x.add_(1) * y + bias

        a, b = batch(), batch()
        pairs = [(a, a)] * 4 + [(a, b)] * 3 + [(b, b), (bias, b), (bias, b), (a, b)]
        return [step(*pair) for pair in pairs], a, b, bias

    compare(job)


def test_views_that_overlap_and_are_written():
    def job(wrap):
        rows, step = batch(), wrap(lambda x, y: x.add_(1) * y)
        return [step(rows[:2], rows[1:3]) for _ in range(5)], rows

    compare(job)


def test_a_carried_tensor_that_is_sometimes_reset_to_another_name():
    def job(wrap):
        state = types.SimpleNamespace(start=batch(), hidden=None)

        @wrap
        def step():
            state.hidden = state.hidden * 2 + state.start
            return state.hidden

        results = []
        for index in range(9):
            if index < 5:
                state.hidden = state.start
            results.append(step())
        return results

    compare(job)


def test_gradients_accumulate_across_calls():
    def job(wrap):
        model = mlp(8, 1).to("tpu")
        optimizer = optim.SGD(model.parameters(), 0.1)
        backward = wrap(lambda x: model(x).square().mean().backward())
        for _ in range(4):
            for _ in range(3):
                backward(batch())
            optimizer.step()
            optimizer.zero_grad()
        assert is_replayed(functools.partial(backward, batch())) == (wrap is torch.tpu.capture)
        return model.state_dict()

    compare(job)


def _swap_data(job):
    job.kept = job.model[0].weight.data
    job.model[0].weight.data = torch.ones(8, 8, device="tpu")


def _restore(job):
    state = copy.deepcopy(job.optimizer.state_dict())
    for each in state["state"].values():
        each["step"] += 100
    job.optimizer.load_state_dict(state)


CHANGES = {
    "eval": lambda job: job.model.eval(),
    "dropout": lambda job: setattr(job.model[1], "p", 0.1),
    "attribute": lambda job: setattr(job, "weight", 3.0),
    "cpu tensor": lambda job: job.offset.add_(1),
    "frozen": lambda job: job.model[0].bias.requires_grad_(False),
    "data": _swap_data,
    "layer": lambda job: job.model.append(nn.Tanh()),
    "hook": lambda job: job.model[0].register_forward_hook(lambda *io: io[2] * 2),
    "weight decay": lambda job: job.optimizer.param_groups[0].update(weight_decay=0.5),
    "betas": lambda job: job.optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "restored": _restore,
    "weights": lambda job: job.model.load_state_dict(mlp(8, 1).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_changes_between_calls(change):
    class Job:
        def __init__(self):
            self.model = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to("tpu")
            self.optimizer = optim.Adam(self.model.parameters(), 0.05)
            self.weight, self.offset, self.steps_done = 2.0, torch.zeros(8), 0

        def step(self, x):
            self.optimizer.zero_grad()
            loss = self.model(x + self.offset.to("tpu")).square().mean() * self.weight
            loss.backward()
            self.optimizer.step()
            return loss

    def run(wrap):
        job, losses = Job(), []
        step = wrap(job.step)
        for job.steps_done in range(10):
            if job.steps_done == 5:
                CHANGES[change](job)
            losses.append(step(batch()))
        step(batch())
        assert is_replayed(functools.partial(step, batch())) == (wrap is torch.tpu.capture)
        return losses, job.model.state_dict()

    compare(run)


def test_a_tensor_that_the_step_replaces_is_carried_on():
    def job(wrap):
        hidden, history = torch.zeros(4, 8, device="tpu"), []

        @wrap
        def step(x):
            nonlocal hidden
            hidden = torch.tanh(hidden + x)

        for _ in range(6):
            step(batch())
            history.append(hidden)
        assert is_replayed(functools.partial(step, batch())) == (wrap is torch.tpu.capture)
        return history

    compare(job)


def test_ambient_settings_have_their_own_recordings():
    def job(wrap):
        layer = nn.Linear(8, 8).to("tpu").requires_grad_(False)
        step, results = wrap(layer), []
        for is_on in [False] * 4 + [True] * 4 + [False]:
            with torch.autocast("tpu", enabled=is_on):
                results.append(step(batch()))
        return results

    compare(job)


def test_a_dropped_argument_takes_its_memory_with_it():
    class Cache:
        def __init__(self):
            self.keys = torch.zeros(1 << 16, device="tpu")

    step = torch.tpu.capture(lambda cache: (cache.keys.add_(1).sum(), cache))
    gc.collect()
    before, cache = torch.tpu.memory_allocated(), Cache()
    assert [step(cache)[0].item() / 2**16 for _ in range(5)] == [1, 2, 3, 4, 5]
    assert step(cache)[1] is cache
    del cache
    gc.collect()
    assert torch.tpu.memory_allocated() == before


def test_an_argument_that_is_always_new_is_pointed_out():
    step, x = torch.tpu.capture(lambda x, rate: x * rate), batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rate in range(20):
            assert_same(step(x, rate / 2), x * (rate / 2))
    assert ["as a tensor" in str(warning.message) for warning in caught] == [True]


def test_calls_that_are_all_first_ones_are_fused():
    step, x = torch.tpu.capture(lambda x, rate: (x * rate + 1).sin()), batch()
    for rate in range(2, 10):
        torch.tpu.wait_for_compiles()
        torch.tpu.reset_stats()
        step(x, rate / 7)
    assert torch.tpu.stats().launches == 1


@pytest.mark.parametrize(
    ("kind", "add"),
    [
        (types.SimpleNamespace, setattr),
        (type("Settings", (), {}), setattr),
        (type("Slots", (), {"__slots__": ("scale",)}), setattr),
        (lambda: type("Class", (), {}), setattr),
        (nn.Identity, setattr),
        (nn.Identity, nn.Module.register_buffer),
    ],
)
@pytest.mark.parametrize(
    "scale_of",
    [lambda owner: getattr(owner, "scale", 2), lambda x: x.scale if hasattr(x, "scale") else 2],
)
def test_what_a_compiled_function_reads_by_name_is_guarded(kind, add, scale_of):
    torch.compiler.reset()
    settings = kind()
    scaled = torch.compile(lambda x: x * scale_of(settings), fullgraph=True)
    step = torch.tpu.capture(lambda x: scaled(x) + 1)
    for scale in (2, 3, 5):
        if scale != 2:
            add(settings, "scale", torch.tensor(scale).to("tpu"))
        for x in (batch() for _ in range(5)):
            assert_same(step(x), x * scale + 1)
        assert is_replayed(functools.partial(step, x))
