"""Recurrent layers, which are one loop each, and packed sequences."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from sweeps.padded import pad_everywhere, poisoned
from tests.helpers import assert_matches_cpu, assert_same, on_both, to

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, 2, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def dense(layer, x, *states):
    return tree_leaves(layer(x, states[0] if len(states) == 1 else states or None))


def packed(layer, x, *states):
    sequences = pack_padded_sequence(x, [2, 5, 1, 5, 3], layer.batch_first, enforce_sorted=False)
    y, last = layer(sequences, states[0] if len(states) == 1 else states or None)
    return [pad_packed_sequence(y, layer.batch_first, -1.5, 7)[0], *tree_leaves(last)]


def with_gradients(run, layer, *inputs, order=1):
    leaves = [*(x.requires_grad_() for x in inputs), *layer.parameters()]
    found = [run(layer, *inputs)]
    for left in reversed(range(order)):
        total = sum(y.sin().sum() for y in found[-1])
        found.append(torch.autograd.grad(total, leaves, create_graph=left > 0))
    return found


@pytest.mark.parametrize("run", [dense, packed])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_the_cpu_on_padded_buffers(name, run):
    on_cpu, on_tpu = on_both(LAYERS[name]())
    x = torch.randn(5, 5, 3)
    inputs = [x, *map(torch.randn_like, dense(on_cpu, x)[1:])]
    with poisoned() as planned:
        pad_everywhere(given := to("tpu", inputs))
        actual = with_gradients(run, on_tpu, *given)
    assert planned.count(torch.ops.torchtpu.recurrence.default) >= 2
    assert_same(actual, with_gradients(run, on_cpu, *inputs), **CLOSE)


@pytest.mark.parametrize(("kind", "run"), [(nn.LSTM, packed), (nn.GRU, dense)])
def test_second_derivatives(kind, run):
    on_cpu, on_tpu = on_both(kind(3, 2).double())
    x = torch.randn(5, 5, 3, dtype=torch.float64)
    actual = with_gradients(run, on_tpu, x.to("tpu"), order=2)
    assert_same(actual, with_gradients(run, on_cpu, x, order=2))


def test_what_follows_a_sequence_is_never_read():
    on_cpu, on_tpu = on_both(LAYERS["gru"]())
    x = torch.randn(5, 5, 3)
    x[2:, 0] = x[1:, 2] = torch.nan
    actual = with_gradients(packed, on_tpu, x.to("tpu"))
    assert_same(actual, with_gradients(packed, on_cpu, x), **CLOSE)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_layer_is_one_op_whatever_its_length(context):
    layer, x = nn.GRU(3, 4).to("tpu"), torch.randn(50, 2, 3).to("tpu")
    torch.tpu.reset_stats()
    with context():
        layer(x)[0].cpu()
    assert torch.tpu.stats().launches <= 2


def test_dropout_is_between_layers_and_only_in_training():
    on_cpu, on_tpu = on_both(nn.GRU(3, 4, 2, dropout=1.0))
    x = torch.randn(5, 2, 3)
    for is_training in (True, False):
        actual = dense(on_tpu.train(is_training), x.to("tpu"))
        assert_same(actual, dense(on_cpu.train(is_training), x), **CLOSE)


def test_autocast():
    on_cpu, on_tpu = on_both(nn.LSTM(3, 4))
    x = torch.randn(5, 5, 3)
    with torch.autocast("tpu"):
        outputs, grads = with_gradients(packed, on_tpu, x.to("tpu"))
    assert {y.dtype for y in outputs} == {torch.bfloat16}
    actual = [[y.float() for y in outputs], grads]
    assert_same(actual, with_gradients(packed, on_cpu, x), rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_compiled(allow_rnn):
    on_cpu, on_tpu = on_both(nn.GRU(3, 4))
    x = torch.randn(2, 2, 3)
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        torch.compiler.reset()
        actual = with_gradients(torch.compile(dense, fullgraph=allow_rnn), on_tpu, x.to("tpu"))
    assert_same(actual, with_gradients(dense, on_cpu, x), **CLOSE)


def test_function_transforms():
    layers = dict(zip(("cpu", "tpu"), on_both(nn.RNN(3, 4)), strict=True))

    def derivatives(x):
        def total(x):
            return layers[x.device.type](x)[0].sum()

        return torch.func.grad(total)(x), torch.func.jvp(total, (x,), (x,))

    assert_matches_cpu(derivatives, torch.randn(2, 2, 3), **CLOSE)


def test_packing_integers():
    def there_and_back(ids):
        sequences = pack_padded_sequence(ids, [3, 2, 2], batch_first=True)
        return sequences[:2], pad_packed_sequence(sequences, padding_value=-1)

    assert_matches_cpu(there_and_back, torch.randint(9, (3, 4)))


@pytest.mark.parametrize(
    ("lengths", "message"), [([2, 3], "sorted in decreasing order"), ([2, 0], "greater than 0")]
)
def test_bad_lengths_get_pytorchs_errors(lengths, message):
    with pytest.raises(RuntimeError, match=message):
        pack_padded_sequence(torch.ones(3, 2, 1, device="tpu"), lengths)
