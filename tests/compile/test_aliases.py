"""Results that view an input which the graph has written."""

import pytest
import torch

from tests.helpers import assert_same, run_python


def write_a_part(x):
    x[..., :2] = 7.0
    return x.flatten(0, 1)


def write_all(x):
    x.mul_(2)
    return x.flatten(0, 1)[1:]


def write_through_a_view(x):
    rows = x.flatten(0, 1)
    rows[1:].add_(1)
    # With gradients, PyTorch compiles one of several views as a copy.
    return rows[len(x) :] if x.requires_grad else rows.split(len(x))[1]


def write_with_a_clone(x):
    x.copy_(new := x + 1)
    return new.flatten(0, 1)


LAYOUTS = {
    "offset": lambda x: x[1:],
    "gaps": lambda x: x[..., 1::2],
    "permuted": lambda x: x[1:].permute(1, 2, 0),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function", [write_a_part, write_all, write_through_a_view, write_with_a_clone]
)
def test_a_view_of_a_written_input(function, layout, requires_grad):
    def observed(run, device, length):
        leaf = torch.arange(length * 24.0).view(length, 4, 6).to(device)
        stored = leaf.requires_grad_(requires_grad) * 1
        result = run(LAYOUTS[layout](stored))
        gradients = torch.autograd.grad(result.square().sum(), leaf) if requires_grad else ()
        before = result.detach().clone()
        result.detach().neg_()
        return before, stored.detach(), *gradients

    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    for length in (8, 9):
        assert_same(observed(compiled, "tpu", length), observed(function, "cpu", length))


def test_cached_views_of_a_batched_product_keep_their_sizes(tmp_path):
    """glibc overwrites freed memory here, so sizes that were saved from it are always wrong."""
    code = """
        import torch, torchtpu
        def views(x, w):
            y = x @ w
            return y[:, 1:], y.transpose(0, 1)
        def observed(run, device):
            torch.manual_seed(0)
            x, w = (torch.randn(*s).to(device).requires_grad_() for s in [(2, 3, 4), (4, 5)])
            a, b = run(x, w)
            return [t.cpu() for t in (a, b, *torch.autograd.grad(a.sum() + b.sin().sum(), (x, w)))]
        for _ in range(2):
            torch.compiler.reset()
            ours = observed(torch.compile(views), "tpu")
            torch.testing.assert_close(ours, observed(views, "cpu"))
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    assert run_python(code, MALLOC_PERTURB_=165, TORCHINDUCTOR_CACHE_DIR=tmp_path) == "1"
