"""Cases from `module_db`: outputs, gradients and buffers, from the same weights on both devices."""

import copy
import functools

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map

from sweeps.cases import Case, on_cpu
from sweeps.compare import assert_agree, copied, doubled, tensors_in


def cases():
    for info in module_db:
        for check in ("train", "eval"):
            yield Case("modules", info.name, check, functools.partial(_trials, info, check))


def _trials(info, check):
    options = {"requires_grad": True, "training": check == "train"}
    for sample in info.module_inputs_func(info, device="cpu", dtype=torch.float32, **options):
        if sample.forward_input is not None:
            yield functools.partial(_noted, info, sample, check == "train")


def _noted(info, sample, training):
    try:
        _compare(info, sample, training)
    except Exception as error:
        settings = sample.constructor_input
        error.add_note(f"{sample.desc} {settings.args} {settings.kwargs}")
        raise


def _compare(info, sample, training):
    settings, call = sample.constructor_input, sample.forward_input
    call = (call.args, call.kwargs)
    module = on_cpu(info.module_cls, *settings.args, **settings.kwargs).train(training)
    if info.is_lazy:
        on_cpu(_run, module, _moved(call, "cpu"))  # Makes the weights.

    before = torch.get_rng_state()
    expected = on_cpu(_run, copy.deepcopy(module), _moved(call, "cpu"))
    drew_numbers = not torch.equal(before, torch.get_rng_state())
    assert_agree(
        _run(copy.deepcopy(module).to("tpu"), _moved(call, "tpu")),
        expected,
        values=not drew_numbers,
        exact_run=lambda: _run(copy.deepcopy(module).double(), doubled(call)),
    )


def _moved(call, device):
    def move(node):
        if isinstance(node, PackedSequence):  # Its batch sizes stay on the CPU.
            return node._replace(data=copied(node.data, "cpu")).to(device)
        return copied(node, device)

    return tree_map(move, call, is_leaf=lambda node: isinstance(node, PackedSequence | torch.Size))


def _run(module, call):
    args, kwargs = call
    outputs = module(*args, **kwargs)
    results = [result for result in tensors_in(outputs) if result.requires_grad]
    inputs = [x for x in (*tensors_in(call), *module.parameters()) if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, generator=generator).to(y.device, y.dtype) for y in results]
    grads = torch.autograd.grad(results, inputs, weights, materialize_grads=True) if results else ()
    with torch.no_grad():  # Some modules take another path when they need no gradient.
        inferred = None if module.training else module(*args, **kwargs)
    return outputs, grads, inferred, list(module.buffers())
