"""When padding starts and stops, and how far it goes."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_same, bounds, compiles_of, run_python
from torchtpu.device import startup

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


def test_fine_tuning_compiles_two_sets_and_its_restart_none(tmp_path):
    assert fine_tune(tmp_path, 43, 50, 37, 60, 45)[2:] == [0, 0, 0]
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
    def step(length):
        x = torch.tpu.mark_dynamic(torch.ones(2, length, 24).to("tpu"), 1, max=300)
        ramp = torch.arange(length, device="tpu")[:, None] * torch.arange(24, device="tpu")
        loss = (x.requires_grad_() * ramp)[:, 1:].sum()
        loss.backward()
        assert loss.item() == 2 * sum(range(length)) * sum(range(24))
        assert bounds(x.grad) in ([0, 300, 0], [])

    torch.arange(30, device="tpu")  # The host works this out, but must not once 30 is marked.
    assert [compiles_of(step, length) for length in (24, 30, 100, 11, 170)][2:] == [0, 0, 0]


def test_a_symbols_bound_leaves_a_fixed_size_of_the_same_value_alone():
    torch.compiler.reset()

    @torch.compile
    def make(x):
        return x * 2, torch.ones(x.shape[1], 64, device="tpu"), torch.ones(5, 64, device="tpu")

    results = make(torch.tpu.mark_dynamic(torch.ones(2, 64).to("tpu"), 1, max=2048))
    assert [bounds(result) for result in results] == [[0, 2048], [2048, 0], []]


def test_a_new_mark_has_only_the_ops_on_that_tensor_planned():
    weight = nn.Parameter(torch.ones(6, 6).to("tpu"))
    optimizer, planned = torch.optim.Adam([weight], foreach=False), []

    def step(length):
        x = torch.tpu.mark_dynamic(torch.ones(length, 6).to("tpu"), 0, max=64)
        (x @ weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def make_plan(request):
        planned.append(request.op.overloadpacket.__name__)
        return plain(request)

    step(20), step(30)
    plain = startup.hooks().make_plan
    with startup.replaced_hooks(make_plan=make_plan):
        step(40)
    assert sorted(planned) == ["mm", "mm", "sum"]


def is_padded(size):
    result = torch.ones(size, 5).to("tpu").tanh()
    result.cpu()
    return any(bounds(result))


def test_one_of_a_few_sizes_goes_back_to_exact_when_it_is_the_usual_one():
    assert [is_padded(size) for size in (10, 24, 24)] == [False, True, True]
    assert [is_padded(24) for _ in range(60)][-1] is False
    assert is_padded(7)


FEW_SIZES = """
    import torch, torchtpu
    nn, sizes, steps_with_new_programs = torch.nn, {sizes}, []
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 4))
    expected = model(torch.ones(1, 8)).sum().item()
    model.to("tpu")
    for step in range(110 * len(sizes)):
        torch.tpu.reset_stats()
        loss = model(torch.ones(sizes[step % len(sizes)], 8).to("tpu")).sum(1).mean()
        loss.backward()
        assert abs(loss.item() - expected) < 1e-4
        if torch.tpu.stats().compiles + torch.tpu.stats().disk_hits:
            steps_with_new_programs.append(step)
    print(steps_with_new_programs[-1] // len(sizes))
"""


@pytest.mark.parametrize("sizes", [(20, 23, 27), (20, 21)])
def test_usual_sizes_become_exact_for_the_whole_model_at_once(sizes, tmp_path):
    code = FEW_SIZES.format(sizes=sizes)
    last_round, after_a_restart = (
        int(run_python(code, TORCH_TPU_CACHE_DIR=tmp_path)) for _ in range(2)
    )
    assert last_round == 50
    assert after_a_restart <= 1


def test_a_size_that_is_usual_elsewhere_is_still_padded_where_sizes_vary():
    assert [is_padded(size) for size in (10, *[24] * 60)][-1] is False
    for size in (10, 24):
        (result := torch.ones(size, 7).to("tpu").cosh()).cpu()
    assert bounds(result) == [32, 0]


def test_a_first_step_that_differs_from_all_later_ones_starts_no_padding():
    prompt, token = (torch.ones(n, 6).to("tpu").exp() for n in (10, 4))
    for x in (prompt, token, token):
        result = x.sinh()
        assert not any(bounds(result))
        result.cpu()


def test_one_of_many_sizes_stays_padded():
    assert [is_padded(size) for size in (11, 25, 26, 27, 29, *[25] * 60)][1:] == [True] * 64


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


RESTART = """
    import torch, torchtpu
    from torchtpu.native import core
    torch.use_deterministic_algorithms({deterministic})
    for size in {sizes}:
        result = torch.ones(size, 5).to("tpu").tanh()
        print(int(any(core().buffer_type(result).bounds)), end="")
        result.cpu()
"""


def test_what_a_restart_recalls(tmp_path):
    def run(*sizes, deterministic=False):
        code = RESTART.format(sizes=sizes, deterministic=deterministic)
        return run_python(code, TORCH_TPU_CACHE_DIR=tmp_path)

    assert run(20, 21) == "01"
    assert run(20, 21) == "01"  # As the first time, so that it finds the same programs.
    assert run(22, 23, deterministic=True) == "01"
    assert run(*[24] * 52) == "1" * 50 + "00"
    assert run(24, 25) == "01"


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
