"""Ops on long lists of tensors run in pieces that share programs."""

import pytest
import torch

from tests.helpers import assert_matches_cpu, assert_same, compiles_of, to


def mixed(count):
    return [torch.randn([(3,), (2, 4), (5, 1)][number % 3]) for number in range(count)]


def test_stacking_needs_a_few_programs():
    scalars = [torch.tensor(float(number)).to("tpu") for number in range(2000)]
    assert compiles_of(lambda: assert_same(torch.stack(scalars), torch.arange(2000.0))) <= 5


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_joined_pieces_equal_the_whole(join, dim):
    tensors = [torch.randn(2, 3) for _ in range(70)]
    tensors[:20] = [torch.full((2, 3), 2049)] * 19 + [tensors[0].half()]
    assert_matches_cpu(lambda xs: join(xs, dim), tensors, rtol=0, atol=0)
    assert_matches_cpu(lambda xs: join(xs[20:] * 2, dim, out=xs[-1].new_empty(0)), tensors)


def test_joining_keeps_channels_last_and_skips_empty_tensors():
    images = [torch.randn(1, 2, 3, 3).to(memory_format=torch.channels_last) for _ in range(80)]
    assert torch.cat(to("tpu", images)).stride() == torch.cat(images).stride()
    assert_matches_cpu(lambda xs: torch.cat(xs, 1), [torch.empty(0)] * 16 + images)


def test_a_bad_tensor_is_named_by_its_place_in_the_whole_list():
    with pytest.raises(RuntimeError, match="70"):
        torch.cat(to("tpu", [torch.ones(2, 3)] * 70 + [torch.ones(2, 4)]))


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_an_optimizer_with_clipping_gives_the_cpus_weights(options, mode):
    def step(weights, gradients):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        torch.optim.AdamW(weights, 0.1, **options).step()
        return weights, norm

    assert_matches_cpu(step, mixed(100), mixed(100))


def test_more_parameters_of_the_same_shapes_need_no_more_programs():
    def step(count):
        weights = to("tpu", mixed(count))
        for weight in weights:
            weight.grad = weight.clone()
        torch.optim.SGD(weights, 0.1, momentum=0.9).step()

    step(96)
    assert compiles_of(step, 960) == 0


def test_results_and_scalars_keep_their_order():
    scalars = [float(number) for number in range(100)]
    assert_matches_cpu(lambda xs: torch._foreach_mul(xs, scalars), mixed(100))


def test_writes_to_one_storage_keep_their_order():
    def work(x, sources):
        targets = [x[: len(source)] for source in sources]
        torch._foreach_copy_(targets, sources)
        return x

    assert_matches_cpu(work, torch.zeros(3), [torch.randn(2 + n % 2) for n in range(67)])
