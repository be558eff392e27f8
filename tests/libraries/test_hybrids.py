import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from sweeps.tpu import launches_of, refusals_among
from tests.helpers import assert_same, on_both, to
from tests.libraries.test_replayed_generate import LINEAR
from tests.libraries.tiny import language_model, sequences

pytestmark = pytest.mark.slow


def both_passes(query, key, value, decay, rate, state):
    inputs = [x.requires_grad_() for x in (query, key, value, decay, rate, state)]
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    results = modeling_qwen3_5.torch_chunk_gated_delta_rule(
        query, key, value, g=-decay, beta=rate, **options
    )
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)


@pytest.mark.parametrize("length", [1, 64, 150])
def test_the_delta_rule_matches_the_cpu(length):
    vectors = [torch.randn(3, length, *shape) for shape in ((2, 8), (2, 8), (4, 6))]
    given = *vectors, *torch.rand(2, 3, length, 4).clone().unbind(), torch.randn(3, 4, 8, 6)
    moved = to("tpu", given)
    torch.tpu.mark_dynamic(moved[0], 1)
    assert_same(both_passes(*moved), both_passes(*(x.clone() for x in given)), rtol=1e-3, atol=1e-4)
    assert not refusals_among(launches_of(lambda: both_passes(*moved), computes=False))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_longer_sequence_takes_no_more_ops(compiles):
    expected, model = on_both(language_model("qwen3_5_text", **LINEAR))
    run, counts = torch.compile(model, fullgraph=True) if compiles else model, []
    for length in (70, 200):
        ids = sequences(2, length)
        torch.tpu.reset_stats()
        logits = run(ids.to("tpu"), use_cache=False).logits
        counts.append(torch.tpu.stats().ops + torch.tpu.stats().host_ops)
        assert_same(logits, expected(ids).logits, rtol=1e-3, atol=1e-3)
    assert counts[1] < counts[0] + 5
