"""A call is replayed only if all that its Python reads and does has been seen."""

import concurrent.futures
import dataclasses
import itertools
import math
import random
import re
import signal
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.models import mlp
from sweeps.fuzz import states
from tests.capture.test_steps import batch, compare, is_replayed, training
from tests.eager.test_late_errors import limit_memory  # noqa: F401
from tests.helpers import assert_same
from torchtpu.capture import natives

quietly = pytest.mark.filterwarnings("ignore:The captured step")


def test_random_steps_agree_with_the_cpu_and_most_are_replayed():
    replayed = [states.check(states.generate(seed)) for seed in range(40)]
    assert sum(map(bool, replayed)) > 20


class Head(nn.Module):
    temperature = 1.0

    def forward(self, x):
        return x / self.temperature


@dataclasses.dataclass(slots=True)
class Settings:
    scale: float = 1.0


@pytest.mark.parametrize("wrap_model", [lambda f: f, torch.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "change",
    [
        lambda s: setattr(s.head, "temperature", 4.0),
        lambda s: setattr(s.settings, "scale", 3.0),
        lambda s: s.table.fill(3),
        lambda s: s.weight.register_hook(torch.zeros_like),
    ],
)
def test_a_change_from_outside_is_followed_and_then_replayed(change, wrap_model):
    def job(wrap):
        torch.compiler.reset()
        state = types.SimpleNamespace(head=Head(), settings=Settings(), table=np.ones(2))
        state.weight = nn.Parameter(batch())
        optimizer = optim.SGD([state.weight], 0.1)
        model = wrap_model(lambda x: state.head(x * state.weight) * state.settings.scale)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := (model(x) * state.table[0]).square().mean()).backward()
            optimizer.step()
            return loss

        losses = [step(batch()) for _ in range(5)]
        change(state)
        losses += [step(batch()) for _ in range(4)]
        x = batch()
        assert is_replayed(lambda: step(x)) == (wrap is torch.tpu.capture)
        return losses, state.weight

    compare(job)


@pytest.mark.filterwarnings("error:The captured step")
def test_a_setting_that_only_flex_attentions_function_reads():
    def job(wrap):
        torch.compiler.reset()
        settings, x = types.SimpleNamespace(is_flat=False), torch.randn(1, 1, 8, 16).to("tpu")
        step = wrap(lambda x: flex_attention(x, x, x, lambda s, *_: s * (not settings.is_flat)))
        results = [step(x) for _ in range(4)]
        assert is_replayed(lambda: step(x)) == (wrap is torch.tpu.capture)
        settings.is_flat = True
        return results, step(x)

    compare(job)


@pytest.mark.filterwarnings("error:The captured step")
def test_the_gradients_of_weights_that_are_frozen_between_calls():
    def job(wrap):
        thawed, frozen = (nn.Parameter(batch(), requires_grad=False) for _ in range(2))
        optimizer = optim.SGD([frozen], 0.1)

        @wrap
        def step(x):
            thawed.requires_grad_().mul(x).sum().backward()
            thawed.requires_grad_(False)
            optimizer.step()

        gradients = []
        for number in range(10):
            thawed.grad, frozen.grad = None, batch() if number > 4 else None
            step(batch())
            gradients.append(thawed.grad)
        return gradients, frozen

    compare(job)


def _milestones(state, x):
    state.count += 1
    return x * 2 if state.count in {10, 15} else x + 1


def _growing(state, x):
    state.cache = torch.cat([state.cache, x])
    return state.cache.sum()


def _hidden_draw(state, x):
    with torch.random.fork_rng([]):
        return x * torch.rand(()).item()


UNREPLAYABLE = {
    "changes SimpleNamespace.count": _milestones,
    "shape of SimpleNamespace.cache": _growing,
    "adds to or removes from SimpleNamespace.log": lambda state, x: state.log.append(1) or x + 1,
    "random numbers on the host": lambda state, x: x * 2 if random.random() < 0.1 else x + 1,
    "draws random": _hidden_draw,
    "SimpleNamespace.ticks, a count": lambda state, x: x + (next(state.ticks) % 8 == 0),
    r"calls monotonic\(\)": lambda state, x: x + (time.monotonic() < 0),
    r"calls print\(\)": lambda state, x: print(end="") or x + 1,
    "needs the host for a read": lambda state, x: x / (x + 1).sum().item(),
    "needs the host for seeding": lambda state, x: (
        torch.tpu.manual_seed(1) or x + torch.rand_like(x)
    ),
}


@pytest.mark.parametrize("reason", UNREPLAYABLE)
def test_a_step_that_cannot_be_replayed_says_why_and_where_once(reason):
    def job(wrap):
        state = types.SimpleNamespace(count=0, cache=batch(), log=[], ticks=itertools.count())
        step = wrap(UNREPLAYABLE[reason])
        return [step(state, batch()) for _ in range(16)], state.count, state.log, next(state.ticks)

    with pytest.warns(UserWarning, match="cannot be replayed") as caught:
        compare(job)
    (message,) = (str(each.message) for each in caught if "captured" in str(each.message))
    assert re.search(rf"since it .*{reason}.*, at {__file__}:\d+\.", message)


def test_a_result_that_needs_gradients_keeps_them():
    weight = batch().requires_grad_()
    step = torch.tpu.capture(lambda x: x + weight)
    with pytest.warns(UserWarning, match="needs gradients"):
        assert all(step(batch()).requires_grad for _ in range(6))


@quietly
@pytest.mark.parametrize("kind", ["rate", "group", "losses", "scaler", "mixup"])
def test_a_step_that_runs_its_python_is_fused_in_strict(kind):
    def job(wrap):
        model = mlp(8, 1).to("tpu")
        optimizer = optim.Adam(model.parameters(), 0.1)
        scheduler, losses = optim.lr_scheduler.StepLR(optimizer, 7), []
        scaler = torch.amp.GradScaler("tpu", enabled=kind == "scaler")

        @wrap
        def step(x):
            optimizer.zero_grad()
            x = x.lerp(x.flip(0), random.betavariate(2, 2)) if kind == "mixup" else x
            scaler.scale(loss := model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            if kind == "losses":
                losses.append(loss.detach())
            if kind in ("rate", "group"):
                return (
                    scheduler.get_last_lr()[0]
                    if kind == "rate"
                    else optimizer.param_groups[0]["lr"]
                )
            return loss.detach()

        results = []
        for _ in range(12):
            torch.tpu.wait_for_compiles()
            x = batch()
            torch.tpu.reset_stats()
            results.append(step(x))
        assert (torch.tpu.stats().launches <= 5) == (wrap is torch.tpu.capture)
        return results, losses, model.state_dict()

    compare(job)


@pytest.mark.parametrize("is_aliased_at_first", [True, False])
def test_an_argument_that_is_written_by_another_name(is_aliased_at_first):
    def job(wrap):
        state, other = (torch.zeros(3, 2).to("tpu") for _ in range(2))

        @wrap
        def step(x):
            state.add_(1)
            return x * 1

        results = [step((state if is_aliased_at_first else other)[1]) for _ in range(6)]
        results += [step(state[1]) for _ in range(6)]
        assert is_replayed(lambda: step(state[1])) == (wrap is torch.tpu.capture)
        return results

    compare(job)


@pytest.mark.parametrize("is_argument", [False, True])
def test_autograd_notices_what_a_replay_overwrites(is_argument):
    weight, other = batch().requires_grad_(), batch()
    step = torch.tpu.capture(torch.no_grad()(lambda x: (x if is_argument else weight).add_(1) * 1))
    for _ in range(5):
        loss = (weight * weight * other).sum()
        step(other)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("stepwise", [lambda t: math.floor(t / 8), lambda t: np.sqrt(t // 8)])
@quietly
def test_an_optimizers_own_arithmetic_is_followed(stepwise):
    class Decaying(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                count = self.state[weight].setdefault("step", torch.zeros(()))
                weight.add_(weight.grad, alpha=-0.1 * 0.5 ** float(stepwise(count.add_(1).item())))

    def job(wrap):
        model = mlp(8, 1).to("tpu")
        step = wrap(training(model, Decaying(model.parameters(), {})))
        return [step(batch()) for _ in range(20)]

    compare(job)


def test_cpu_arguments_are_moved_in_every_call(mode):
    step, total = torch.tpu.capture(lambda x: x.add_(1) * 2), torch.zeros(2)
    assert [step(total).device.type for _ in range(5)] == ["tpu"] * 5
    assert total.tolist() == [5, 5]


def test_threads_may_share_a_step():
    total = torch.zeros(2).to("tpu")
    steps = [torch.tpu.capture(lambda x: total.add_(x) is None) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda n: steps[n % 2](torch.ones(2).to("tpu")), range(40))]
    assert total.tolist() == [40, 40]


def test_ctrl_c_anywhere_in_a_recording_loses_nothing():
    def interrupted_after(calls):
        state = types.SimpleNamespace(total=torch.full((2,), 5.0).to("tpu"))

        @torch.tpu.capture
        def step(x):
            state.total = state.total + x

        step(x := torch.ones(2).to("tpu"))
        remaining = itertools.count(calls, -1)
        try:
            sys.setprofile(lambda *_: next(remaining) or signal.raise_signal(signal.SIGINT))
            step(x)
            sys.setprofile(None)
        except KeyboardInterrupt:
            return state.total.tolist()
        finally:
            sys.setprofile(None)
            assert not torch.tpu.is_current_stream_capturing()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert sys.gettrace() is tracer
        return None

    tracer, previous = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        totals = [*itertools.takewhile(bool, map(interrupted_after, itertools.count(1, 23)))]
    finally:
        signal.signal(signal.SIGINT, previous)
    assert {total[0] for total in totals} == {6, 7}


@pytest.mark.parametrize("steps_before", [1, 5])
def test_running_out_of_memory_takes_back_the_hosts_step(steps_before, limit_memory):  # noqa: F811
    weight = nn.Parameter(torch.ones(2**20).to("tpu"))
    optimizer = optim.Adam([weight])
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @torch.tpu.capture
    def step():
        weight.square().sum().backward()
        optimizer.step()
        scheduler.step()
        result = weight.grad * 2
        optimizer.zero_grad()
        return result

    for _ in range(steps_before):
        step()
    limit_memory(1)
    with pytest.raises(torch.OutOfMemoryError):
        step()
        torch.tpu.synchronize()
    limit_memory(100)
    step()
    assert optimizer.state[weight]["step"] == scheduler.last_epoch == steps_before + 1


def test_a_later_recording_finds_what_the_observer_has_missed(monkeypatch):
    monkeypatch.setattr(natives, "_PURE_MODULES", (*natives._PURE_MODULES, "time"))
    x = batch()
    step = torch.tpu.capture(lambda x: x + time.localtime(0).tm_hour)
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    for _ in range(5):
        step(x)
    monkeypatch.setenv("TZ", "UTC-3")
    time.tzset()
    try:
        with pytest.raises(RuntimeError, match="no longer does what was recorded"):
            for _ in range(64):
                step(x)
        assert_same(step(x), x + 3)
    finally:
        monkeypatch.undo()
        time.tzset()


def test_a_debuggers_trace_function_is_put_back():
    step, tracer = torch.tpu.capture(lambda x: x + 1), lambda *_: None
    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        with warnings.catch_warnings(action="error"):
            [step(batch()) for _ in range(4)]
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(previous)
