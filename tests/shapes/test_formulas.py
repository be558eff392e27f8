"""One plan serves a bucket: the core works out its sizes, and checks its conditions."""

import contextlib
import operator
import random

import pytest
import torch
import torch.nn.functional as F

from sweeps.padded import poisoned
from tests.helpers import assert_same, bounds, compiles_of, on_both
from tests.shapes.test_padding import CLOSE, FUNCTIONS, Tagger, marked
from torchtpu.device import startup
from torchtpu.native.protocol import Operation
from torchtpu.shapes.formulas import Notes, value_of

BY_OPERATION = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.floordiv,
    Operation.MODULO: operator.mod,
    Operation.EQUAL: operator.eq,
    Operation.UNEQUAL: operator.ne,
    Operation.LESS: operator.lt,
    Operation.AT_MOST: operator.le,
}


@pytest.fixture(autouse=True)
def _poison():
    torch.compiler.reset()
    with poisoned():
        yield


@contextlib.contextmanager
def planned_ops():
    def make_plan(request, plain=startup.hooks().make_plan):  # noqa: B008
        ops.append(request.op.overloadpacket.__name__)
        return plain(request)

    ops = []
    with startup.replaced_hooks(make_plan=make_plan):
        yield ops


def results_of(formula, numbers):
    for operation, first, second in formula.code:
        function = BY_OPERATION.get(Operation(operation))
        numbers.append(function(numbers[first], numbers[second]) if function else first)
        if numbers[-1] is False:
            return None
    return [numbers[position] for position in formula.results]


def test_a_formula_gives_what_its_code_would_or_nothing():
    def code(a, b, c):
        low, high = sorted([a, b])
        rest = [*divmod(high * 3 - 1, abs(c) + 1), 0 * a, a - 0, 0 - b, b // 1, 7 % (abs(a) + 2)]
        return [low if c else high, max(a, 2), a**2, [4, 5][b > 0], *rest, {1: 9}.get(c % 2, 3)]

    draws, served = random.Random(0), 0
    for _ in range(3000):
        first, second = ([draws.randint(-4, 4) for _ in range(3)] for _ in range(2))
        notes = Notes(first)
        tracked = code(*notes.inputs)
        formula = notes.formula(tracked)
        assert [*map(value_of, tracked)] == results_of(formula, [*first]) == code(*first)
        found = results_of(formula, [*second])
        assert found in (None, code(*second))
        served += found is not None and first != second
    assert served > 20


@pytest.mark.parametrize("how", ["strict", "fused"])
def test_a_step_at_a_new_length_asks_python_for_no_plan(how):
    original, model = on_both(Tagger())

    def step(length):
        ids = torch.randint(50, (3, length))
        losses = model(ids.to("tpu")), original(ids)
        gradients = map(torch.autograd.grad, losses, ([*m.parameters()] for m in (model, original)))
        assert_same(*gradients, **CLOSE)

    with torch.tpu.set_eager_mode(how):
        step(23), step(29)
        with planned_ops() as ops:
            step(19), step(31), step(26)
    assert ops == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_new_size_gets_the_strides_of_an_exact_call(name):
    for size in (13, 14, 9):
        x = torch.randn(3, size, 4)
        with torch.tpu.set_dynamic_shapes(False):
            expected = FUNCTIONS[name](x.to("tpu"))
        actual = FUNCTIONS[name](marked(x))
        assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())


@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [
        (lambda x, y: x + y, (9, 9), (9, 10)),
        (lambda x, y: x @ y.T, (9, 9), (11, 10)),
        (lambda x, _: x.topk(8)[0], (9, 9), (7, 7)),
        (lambda x, _: F.conv1d(x[:, None], torch.ones(1, 1, 6).to(x.device)), (9, 9), (5, 5)),
        (lambda x, _: F.pad(x, (-3, -3)), (9, 9), (5, 5)),
        (lambda x, y: x.gather(0, torch.zeros_like(y).long()), (9, 9), (9, 10)),
        (lambda x, y: x[0, :4].copy_(x[0, y.size(1) - 4 : y.size(1)]), (12, 9), (12, 6)),
    ],
)
def test_a_plan_for_good_sizes_lets_no_bad_ones_through(call, good, bad):
    call(*(marked(torch.ones(3, size)) for size in good)).cpu()
    for wrap in (marked, torch.clone):
        with pytest.raises(RuntimeError):
            call(*(wrap(torch.ones(3, size)) for size in bad)).cpu()


def test_a_result_with_no_elements_keeps_its_sizes():
    for size in (9, 13, 11):
        x = torch.ones(3, size, 4)
        for call in (lambda z: z[:0] + z[:1], lambda z: z @ z.new_ones(4, 0)):
            assert_same(call(marked(x)), call(x))


def test_an_op_that_pads_an_exact_buffer_has_a_plan_for_each_size():
    for size in (20, 24, 27, 22, 20):
        x = torch.randn(size, size + 1)
        with torch.tpu.set_dynamic_shapes(False):
            exact = x.to("tpu") * 2
        assert_same(result := exact.sin(), (x * 2).sin(), **CLOSE)
    assert bounds(result) == [32, 32]


def cached(x, cache):
    cache[:, : x.size(1)] += x
    return cache.sum(1)


GRAPHS = {
    **{
        name: FUNCTIONS[name] for name in ("variance", "last", "shifted", "merged", "heads", "loss")
    },
    **{name: FUNCTIONS[name] for name in ("convolution", "positions", "padded by hand", "written")},
    "by its size": lambda x: x.sum(1) / x.size(1) + torch.full_like(x, x.size(1)).mean(1),
    "cast": lambda x: x.double().mT.contiguous().cumsum(2).float(),
    "counted from its size": lambda x: x.sum() * torch.arange(x.size(1), 2 * x.size(1)).to(x),
    "dropped": lambda x: F.dropout(x, 0.3) + torch.rand_like(x) * F.dropout(x.sum(1, True), 0.5),
    "joined": lambda x: torch.cat([x, x[:, :1], x.new_zeros(3, x.size(1), 4)], 1).softmax(1),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_with_a_dynamic_size_is_one_node_with_one_plan(name):
    compiled = torch.compile(GRAPHS[name])

    def run(function, x):
        torch.manual_seed(1)
        torch.tpu.reset_stats()
        y = function(x.requires_grad_())
        ops = torch.tpu.stats().ops
        return ops, (y, torch.autograd.grad(y, x, y.detach()))

    def check(size):
        x = torch.randn(3, size, 4)
        ops, actual = run(compiled, marked(x, max=32))
        with torch.tpu.set_dynamic_shapes(False):
            assert_same(actual, run(GRAPHS[name], x.to("tpu"))[1], **CLOSE)
        assert ops == 1 or name == "counted from its size"

    check(21), check(23)
    with planned_ops() as ops:
        check(19), check(27)
    assert "region" not in ops


def test_a_dynamic_graph_writes_a_part_of_its_input():
    compiled, cache = torch.compile(cached), torch.zeros(3, 40, 4)
    ours = cache.to("tpu")
    for size in (21, 23, 30):
        x = torch.randn(3, size, 4)
        assert_same((compiled(marked(x, max=32), ours), ours), (cached(x, cache), cache), **CLOSE)


def test_a_dynamic_graph_checks_its_indices():
    look_up = torch.compile(lambda x, index: x[:, index] * 2, dynamic=True)
    index = torch.tensor([1, 20]).to("tpu")
    look_up(torch.ones(3, 25).to("tpu"), index).cpu()
    with pytest.raises(IndexError):
        look_up(torch.ones(3, 19).to("tpu"), index).cpu()


def test_a_graph_that_cannot_be_one_node_still_has_one_program_for_a_bucket():
    def function(x):
        return x.sum(1) * x.size(1) ** -0.5 + torch.randint_like(x, 1).sum(1)

    compiled = torch.compile(function)

    def check(size):
        x = torch.randn(3, size)
        assert_same(compiled(marked(x, max=32)), function(x), **CLOSE)

    assert [compiles_of(check, size) for size in (21, 23, 30, 19)][1:] == [0, 0, 0]
