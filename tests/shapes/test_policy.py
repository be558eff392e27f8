"""When padding starts, and how far it goes."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_same, bounds, compiles_of, run_python
from torchtpu.runtime import notices
from torchtpu.shapes import places

FINE_TUNING = """
    import peft, torch, transformers, torchtpu
    sizes = dict(vocab_size=90, hidden_size=24, intermediate_size=40, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=6, target_modules="all-linear")).to("tpu")
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    counts = []
    for length in {lengths}:
        torch.tpu.reset_stats()
        ids = torch.randint(90, (3, length))
        mask = (torch.arange(length) < torch.tensor([[length], [9], [20]])).long()
        loss = model(ids.to("tpu"), mask.to("tpu"), labels=ids.to("tpu")).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        counts.append(torch.tpu.stats().compiles)
    print(counts)
"""


def fine_tune(cache, *lengths, **variables):
    code = FINE_TUNING.format(lengths=lengths)
    return json.loads(run_python(code, TORCH_TPU_CACHE_DIR=cache, **variables))


def test_fine_tuning_compiles_one_set_and_its_restart_none(tmp_path):
    assert fine_tune(tmp_path, 43, 50, 64, 33, 48)[1:] == [0, 0, 0, 0]
    assert fine_tune(tmp_path, 44, 55, 35) == [0, 0, 0]


def test_the_switch_pads_from_the_first_step(tmp_path):
    counts = fine_tune(tmp_path, 43, 50, 37, 60, TORCH_TPU_DYNAMIC_SHAPES="always")
    assert counts[1:] == [0, 0, 0]


class Positions(nn.Module):
    """It makes its positions before any op has seen the ids."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 20), nn.Embedding(200, 20)
        self.register_buffer("mixing", torch.randn(20, 20))
        self.head = nn.Linear(20, 7).requires_grad_(False)

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[1], device=ids.device))
        return self.head((self.words(ids) + places) @ self.mixing).mean(1)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile])
def test_the_switch_pads_batches_and_sequences_but_no_weight(wrap):
    torch.compiler.reset()
    original = Positions()
    with torch.tpu.set_dynamic_shapes("always"), torch.no_grad():
        model = Positions().to("tpu")
        model.load_state_dict(original.state_dict())
        run = wrap(model)

        def check(*shape):
            ids = torch.randint(50, shape)
            assert_same(run(ids.to("tpu")), original(ids))

        counts = [compiles_of(check, *shape) for shape in ((6, 19), (5, 30), (8, 23), (7, 17))]
    assert counts[1:] == [0, 0, 0]
    assert not any(bounds(tensor) for tensor in model.state_dict().values())


def test_the_switch_pads_inputs_that_are_made_on_the_device():
    with torch.tpu.set_dynamic_shapes("always"):
        assert bounds(torch.randn(3, 21, 40, device="tpu")) == [4, 32, 0]
        assert bounds(torch.randn(3, 5, 9, 9).to("tpu").exp()) == [4, 0, 0, 0]


@pytest.mark.parametrize("setting", [True, "always"])
def test_a_model_whose_weights_are_made_at_its_first_call(setting):
    model = nn.Sequential(nn.Tanh(), nn.LazyLinear(3, device="tpu"), nn.LazyLinear(5, device="tpu"))
    with torch.tpu.set_dynamic_shapes(setting):
        assert model(torch.ones(3, 7).to("tpu")).shape == (3, 5)
    assert not any(map(bounds, model.parameters()))


def test_a_mark_leaves_other_tensors_of_that_size_alone():
    ids = torch.tpu.mark_dynamic(torch.ones(2, 64).to("tpu"), 1, max=2048)
    table = torch.ones(100, 128, device="tpu")
    others = torch.zeros(100, 64, device="tpu"), torch.arange(64, device="tpu"), table[:, :64] * 2
    assert [bounds(tensor) for tensor in others] == [[], [], []]
    assert bounds(ids * 2) == bounds(torch.zeros_like(ids)) == [0, 2048]


def test_a_size_that_changes_along_with_a_mark_takes_its_bound():
    code = """
        import torch, torchtpu
        from tests.helpers import bounds, compiles_of

        def step(length):
            x = torch.tpu.mark_dynamic(torch.ones(2, length, 24).to("tpu"), 1, max=300)
            ramp = torch.arange(length, device="tpu")[:, None] * torch.arange(24, device="tpu")
            loss = (x.requires_grad_() * ramp)[:, 1:].sum()
            loss.backward()
            assert loss.item() == 2 * sum(range(length)) * sum(range(24))
            assert bounds(x.grad) in ([0, 300, 0], [])

        torch.arange(30, device="tpu")  # The host works this out, but not once 30 is marked.
        print([compiles_of(step, length) for length in (24, 30, 100, 11, 170)])
    """
    assert json.loads(run_python(code))[2:] == [0, 0, 0]


def test_a_symbols_bound_leaves_a_fixed_size_of_the_same_value_alone():
    torch.compiler.reset()

    @torch.compile
    def make(x):
        return x * 2, torch.ones(x.shape[1], 64, device="tpu"), torch.ones(5, 64, device="tpu")

    results = make(torch.tpu.mark_dynamic(torch.ones(2, 64).to("tpu"), 1, max=2048))
    assert [bounds(result) for result in results] == [[0, 2048], [2048, 0], []]


def is_padded(size):
    result = torch.ones(size, 5).to("tpu").tanh()
    result.cpu()
    return any(bounds(result))


def test_a_dimension_that_has_varied_never_goes_back():
    assert [is_padded(size) for size in (10, 24, 10, *[24] * 60)] == [False, *[True] * 62]


def test_a_last_smaller_batch_leaves_the_full_ones_without_waste():
    def bound(size):
        (result := torch.ones(size, 5).to("tpu").tanh()).cpu()
        return bounds(result)

    assert [bound(size) for size in (*[100] * 20, 7, 100, 90)][-4:] == [
        [],
        [16, 0],
        *[[100, 0]] * 2,
    ]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
def test_ids_and_masks_are_padded_from_the_first_step(dtype):
    for batch, length, bound in ((3, 21, [0, 32]), (1, 130, [160]), (3, 384, [0, 384])):
        places.forget()
        ids = torch.ones(batch, length, dtype=dtype).to("tpu")
        assert bounds(ids * 0.5) == bound
        assert bounds(torch.ones(length, 7, device="tpu")) == [bound[-1], 0]


def test_other_inputs_and_a_models_own_integers_start_exact():
    class Windows(nn.Module):
        def forward(self, x):
            return x + self.distances

    model = Windows()
    model.register_buffer("distances", torch.ones(99, 99, dtype=torch.int64))
    given = torch.ones(99, 99), torch.ones(99, dtype=torch.int64), torch.ones(2, 99, 99).bool()
    assert [bounds(model.to("tpu")(x.to("tpu")) * 0.5) for x in given] == [[], [], []]


def test_one_more_id_for_the_targets_does_not_raise_the_bucket():
    ids = torch.ones(40, 129, dtype=torch.int64).to("tpu")
    assert bounds(ids[:, :-1] * 0.5) == bounds(ids[:, 1:] * 0.5) == [0, 128]


@pytest.mark.parametrize(("lengths", "count"), [([70], 1), ([128], 0), ([70, 71], 0)])
def test_a_steady_length_that_wastes_much_is_told_once(lengths, count, monkeypatch, recwarn):
    monkeypatch.setattr(notices, "_given", set())
    for length in lengths * 120:
        (torch.ones(2, length, dtype=torch.int64).to("tpu") * 0.5).cpu()
    told = [str(each.message) for each in recwarn if "set_dynamic_shapes" in str(each.message)]
    assert len(told) == count
    assert all("70" in each and "128" in each for each in told)


def test_a_first_step_that_differs_from_all_later_ones_starts_no_padding():
    prompt, token = (torch.ones(n, 6).to("tpu").exp() for n in (10, 4))
    for x in (prompt, token, token):
        result = x.sinh()
        assert not any(bounds(result))
        result.cpu()


def test_a_loop_over_layers_keeps_its_widths_exact_while_the_length_varies():
    weights = [torch.ones(n, n + 4).to("tpu").requires_grad_() for n in (20, 24, 28)]
    for length in (40, 50, 45, 60):
        x = torch.ones(length, 20).to("tpu")
        for weight in weights:
            x = F.pad(x @ weight, (0, 2))[:, :-2] + torch.ones(weight.shape[1], device="tpu")
        gradients = torch.autograd.grad(x.sum(), weights)
    assert bounds(x) == [64, 0]
    assert not any(map(bounds, gradients))


def test_a_length_that_comes_again_is_padded_in_the_backward_pass_too():
    weight = torch.ones(7, device="tpu", requires_grad=True)

    def step(length):
        shifted = (torch.ones(length, 7).to("tpu") * weight)[1:].exp()
        torch.autograd.grad(shifted[1:].neg().sum(), weight)[0].cpu()

    assert [compiles_of(step, n) for n in (40, 50, 45, 60, 55, 37, 50, 45)][2:] == [0] * 6


RESUMED = """
    import hashlib, pathlib, torch, torchtpu, transformers
    sizes = dict(vocab_size=90, hidden_size=24, intermediate_size=40, num_attention_heads=2)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.to("tpu")
    optimizer, path, first = torch.optim.AdamW(model.parameters()), pathlib.Path("{path}"), {first}
    if first:
        model.load_state_dict(torch.load(path)[0]), optimizer.load_state_dict(torch.load(path)[1])
    for step, length in [*enumerate((43, 20, 64, 50, 27))][first:]:
        torch.manual_seed(step)
        ids = torch.randint(90, (3, length)).to("tpu")
        model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
        if step == 1:
            torch.save([model.state_dict(), optimizer.state_dict()], path)
    weights = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
    print(hashlib.sha256(weights.numpy()).hexdigest())
"""


def test_cold_warm_and_resumed_runs_give_the_same_bits(tmp_path):
    codes = (RESUMED.format(path=tmp_path / "saved.pt", first=first) for first in (0, 0, 2))
    assert len({run_python(code, TORCH_TPU_CACHE_DIR=tmp_path / "cache") for code in codes}) == 1


RESTART = """
    import torch, torchtpu
    from torchtpu.native import core
    for size in {sizes}:
        result = torch.ones(size, 5).to("tpu").tanh()
        print(int(any(core().buffer_type(result).bounds)), end="")
        result.cpu()
"""


def test_nothing_that_a_run_learns_reaches_the_next(tmp_path):
    for sizes in ((20, 21), (22, 23)):
        assert run_python(RESTART.format(sizes=sizes), TORCH_TPU_CACHE_DIR=tmp_path) == "01"


def test_a_closure_pads_and_the_step_around_it_does_not():
    weights = [nn.Parameter(torch.ones(n, 3).to("tpu")) for n in (5, 9)]
    optimizer, seen = torch.optim.RMSprop(weights, foreach=False), []

    def closure(length):
        x = torch.ones(length, 5).to("tpu") @ weights[0]
        seen.append(bounds(x))
        (x.sum() + weights[1].sum()).backward()

    optimizer.step(lambda: closure(20))
    optimizer.step(lambda: closure(21))
    optimizer.step(closure=lambda: closure(22))
    assert seen == [[], [32, 0], [32, 0]]
    assert not any(bounds(state["square_avg"]) for state in optimizer.state.values())


def test_a_gradient_does_not_take_a_width_for_the_rows_of_a_batch():
    table = torch.ones(100, 60).to("tpu").requires_grad_()

    def step(length):
        x = torch.ones(3, length, dtype=torch.long).to("tpu")[..., None] * table[:length]
        (grad,) = torch.autograd.grad(x.sum(), table)
        assert (bounds(grad), grad.sum().item()) == ([], 3 * 60 * length)

    assert [compiles_of(step, length) for length in (20, 29, 18, 23)][2:] == [0, 0]


def test_neither_flags_nor_a_batch_are_taken_for_a_length():
    flags = torch.zeros(1, 5, dtype=torch.bool, device="tpu")
    assert bounds(flags * torch.ones(1, 5, device="tpu")) == []
    (torch.ones(2, 6, dtype=torch.long).to("tpu") * 0.5).cpu()
    assert bounds(torch.ones(6, 3, 7, device="tpu")) == []
