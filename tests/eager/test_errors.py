"""Bad calls and failures name their cause, and lose nothing."""

import gc
import itertools
import signal
import threading

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same, bounds, warm_up
from torchtpu.device import startup
from torchtpu.programs import tiers
from torchtpu.runtime import compiler

UNSEEN_LENGTHS = itertools.count(7001)


def on_device(values):
    return torch.tensor(values).to("tpu")


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, host: x + host,
        lambda x, host: host * x,
        lambda x, host: x.add_(host),
        lambda x, host: x @ host,
        lambda x, host: torch.cat([x, host]),
        lambda x, host: torch.neg(x, out=host),
        lambda x, host: host.sum().add_(x.sum()),
        lambda x, host: F.embedding(host.long(), x[:, None]),
        lambda x, host: F.mse_loss(x, host),
        lambda x, host: torch._foreach_add_([x], [host]),
    ],
)
def test_mixing_devices_is_refused(mix, mode):
    x = on_device([1.0, 2.0])
    with pytest.raises(RuntimeError, match=r'same device.*\.to\("tpu"\)'):
        mix(x, torch.zeros(2))
    assert (x + torch.tensor(1)).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + x[:, :2], "size|broadcast"),
        (lambda x: x @ x, "shapes|dim"),
        (lambda x: x @ x.t().double(), "same dtype"),
        (lambda x: x[:1].expand(2, 3).add_(1), "single memory location"),
        (lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]), "single memory location"),
        (lambda x: x.long().add_(0.5), "can't be cast"),
        (
            lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 2, x.t()[None, None]),
            "length",
        ),
        (lambda x: x.byte().fill_(300), "overflow"),
    ],
)
def test_a_bad_call_raises_at_once(call, message, mode):
    x = torch.ones(2, 3, device="tpu")
    with pytest.raises(RuntimeError, match=message):
        call(x)
    assert_same(x, torch.ones(2, 3))


@pytest.mark.parametrize("bad", [3, -4, 2**32])
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("index", lambda x, i: x[i]),
        ("embedding", lambda x, i: F.embedding(i, x)),
        ("gather", lambda x, i: x.gather(1, i[None])),
        ("nll_loss", lambda x, i: F.cross_entropy(x[:2], i)),
        ("index_put", lambda x, i: x.index_put_((i,), x.new_zeros(()))),
        ("scatter", lambda x, i: x.scatter_(0, i[None], 0.0)),
        ("index_copy", lambda x, i: x.index_copy_(0, i, x[:2] * 2)),
    ],
)
def test_an_index_out_of_range_raises_and_changes_nothing(name, use, bad, mode):
    x = torch.ones(3, 3, device="tpu")
    with pytest.raises(IndexError, match=f"aten::_?{name}.*out of range"):
        use(x, on_device([1, bad]))
        torch.tpu.synchronize()
    assert_same(x, torch.ones(3, 3))


def test_a_bad_index_raises_in_a_fused_program_and_its_result_stays_unreadable(fused):
    x = torch.ones(3, device="tpu")
    warm_up(lambda: (x * 2)[on_device([0])].cpu())
    result = (x * 2)[on_device([3])]
    for read in (result.cpu, result.cpu, (lambda: (result + 1).cpu())):
        with pytest.raises(IndexError, match="aten::index"):
            read()


@pytest.fixture
def little_memory():
    gc.collect()
    torch.tpu.synchronize()
    limit = torch.tpu.memory_reserved() + 10 * 2**20
    torch.tpu.set_per_process_memory_fraction(limit / torch.tpu.mem_get_info()[1])
    yield
    torch.tpu.set_per_process_memory_fraction(1)


def test_exhaustion_is_an_out_of_memory_error(mode, little_memory):
    x = torch.ones(2**20, device="tpu")
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        torch.empty(2**45, device="tpu")
    with pytest.raises(torch.OutOfMemoryError):
        kept = [x * i for i in range(4)]
        torch.tpu.synchronize()
    kept = None  # noqa: F841
    assert x[-1].item() == 1


@pytest.fixture
def while_compiling(monkeypatch):
    """Arrange for an action to happen in the middle of one compile, of any op or a named one."""
    original = compiler.compile_function

    def arrange(action, name=None):
        once = threading.Lock()

        def compile_function(function, *arguments):
            if name in (None, function.__name__) and once.acquire(blocking=False):
                action()
            return original(function, *arguments)

        monkeypatch.setattr(compiler, "compile_function", compile_function)

    return arrange


@pytest.fixture
def unseen():
    """A tensor of a shape for which nothing has been compiled."""
    return torch.ones(next(UNSEEN_LENGTHS)).to("tpu")


def refuse():
    raise RuntimeError("the compiler refused")


def test_ctrl_c_in_a_flush_loses_nothing(fused, while_compiling, unseen):
    result = unseen.add_(1) * 3
    while_compiling(lambda: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job has none.
    with pytest.raises(KeyboardInterrupt):
        result.cpu()
    signal.signal(signal.SIGINT, previous)
    assert (unseen[0].item(), result[0].item()) == (2, 6)


def test_a_finalizer_may_use_the_device_in_a_flush(mode, while_compiling, unseen):
    seen = []

    class Garbage:
        def __del__(self):
            seen.append((unseen + 10).cpu()[0].item())

    def collect():
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect()

    while_compiling(collect)
    assert (unseen.mul_(2) - 5)[0].item() == -3
    assert seen == [12]


def test_a_value_that_could_not_be_computed_raises_when_read(fused, while_compiling, unseen):
    failed, fine = unseen.exp() + 1, unseen.neg()
    while_compiling(refuse, "exp")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="compile exp: the compiler refused"):
            failed.cpu()
    assert fine[0].item() == -1


@pytest.mark.parametrize("name", ["debug", "strict"])
def test_an_in_place_op_that_fails_leaves_its_target_as_it_was(name, while_compiling, unseen):
    while_compiling(refuse)
    with torch.tpu.set_eager_mode(name), pytest.raises(RuntimeError, match="refused"):
        unseen.mul_(5)
        if name == "strict":  # It does not wait for the compiler.
            unseen.mul_(5)
            torch.tpu.synchronize()
    assert unseen.add_(1)[0].item() == 2


def test_an_error_in_choosing_a_fused_program_is_raised_and_loses_nothing(fused, unseen):
    def choose(segment):
        if len(segment.calls) > 1:
            raise TimeoutError("no choice was made")
        return tiers.choose_executable(segment)

    with startup.replaced_hooks(choose_executable=choose):
        result = unseen.add_(1) * 3
        with pytest.raises(RuntimeError, match="no choice was made"):
            result.cpu()
        assert (unseen.cpu()[0], result.cpu()[0]) == (2, 6)


def test_padding_goes_on_after_an_optimizer_has_raised():
    class Failing(torch.optim.Optimizer):
        def step(self):
            raise KeyError

    with pytest.raises(KeyError):
        Failing([torch.nn.Parameter(torch.ones(1).to("tpu"))], {}).step()
    with torch.tpu.set_dynamic_shapes("always"):
        assert bounds(torch.randn(3, 21, 41, device="tpu")) == [4, 32, 0]


def test_a_fused_program_that_fails_to_compile_runs_op_by_op(fused, while_compiling, unseen):
    def step():
        return (unseen.add_(1) * 2).cpu()[0].item()

    step()
    while_compiling(refuse)
    with pytest.warns(UserWarning, match="runs op by op"):
        warm_up(step, times=2)
    assert step() == 10
    assert torch.tpu.stats().launches == 2
