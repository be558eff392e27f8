"""Compares one architecture's outputs, gradients and generated tokens with the CPU's."""

import copy
import functools

import torch
from torch.utils._pytree import tree_leaves

from sweeps.cases import NotApplicable, on_cpu
from sweeps.compare import copied, doubled
from sweeps.models.building import build

MODES = ("strict", "fused", "compiled")
# Errors are measured against a tensor's largest element. A gradient that should be zero is all
# rounding, so it is also measured against the model's largest.
_TOLERANCE, _NOISE = 1e-3, 1e-5
_NEW_TOKENS = 3
_NOT_FOR_GENERATION = ("decoder_input_ids", "use_cache")


def check(name, mode):
    _, tokens = _expected(name)

    def check_step():
        model, inputs = _on_device(name)
        _assert_as_on_cpu(name, _step(model, model, inputs))

    with torch.tpu.set_eager_mode("fused" if mode == "fused" else "strict"):
        if mode == "compiled":
            return _check_compiled(name, *_on_device(name))
        check_step()
        if mode == "fused":  # A segment is fused once it has recurred.
            check_step()
            torch.tpu.wait_for_compiles()
            check_step()
        if tokens:
            _assert_same_tokens(_generate(*_on_device(name)), tokens)
    return None


def _on_device(name):
    model, inputs = build(name)
    return copy.deepcopy(model).to("tpu"), copied(inputs, "tpu")


def _check_compiled(name, model, inputs):
    def run(model, inputs, backend):
        torch.compiler.reset()
        _assert_as_on_cpu(name, _step(model, torch.compile(model, backend=backend), inputs))
        if tokens := _expected_with_static_cache(name):
            # The automatic path, which compiles the decoding step on tpu.
            _assert_same_tokens(_generate(model, inputs, cache_implementation="static"), tokens)

    try:
        run(model, inputs, "tpu")
    except Exception:
        on_cpu(run, *copy.deepcopy(build(name)), "aot_eager")  # Otherwise Dynamo is at fault.
        raise


@functools.lru_cache(maxsize=1)
def _expected(name):
    model, inputs = copy.deepcopy(build(name))  # Some models change their inputs, or themselves.
    return on_cpu(_step, model, model, inputs), _tokens_on_cpu(name)


def _expected_with_static_cache(name):
    can_compile = build(name).model._can_compile_fullgraph
    return can_compile and _tokens_on_cpu(name, cache_implementation="static")


def _tokens_on_cpu(name, **options):
    try:
        return on_cpu(_generate, *copy.deepcopy(build(name)), **options)
    except NotApplicable:
        return None


def _step(model, forward, inputs):
    model.zero_grad()
    results = forward(**inputs)
    outputs = {
        f"output {key}[{index}]": leaf
        for key, value in results.items()
        for index, leaf in enumerate(tree_leaves(value))
        if torch.is_tensor(leaf)
    }
    first = next(output for output in outputs.values() if output.requires_grad)
    weights = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
    first.backward(weights.to(first))
    gradients = {f"gradient {n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {key: value.detach().cpu() for key, value in (outputs | gradients).items()}


def _generate(model, inputs, **options):
    prompt = {key: value for key, value in inputs.items() if key not in _NOT_FOR_GENERATION}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    options |= {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1}
    return model.generate(**prompt, **options).tolist()


def _assert_same_tokens(actual, expected):
    assert actual == expected, f"generated {actual}, expected {expected}"


def _assert_as_on_cpu(name, actual):
    """The CPU's own rounding can put it on the wrong side of a ReLU or a maximum."""
    try:
        _assert_close(actual, _expected(name)[0])
    except AssertionError as mismatch:
        try:
            _assert_close(actual, _expected_in_float64(name))
        except (AssertionError, RuntimeError):  # Not every model runs in float64.
            raise mismatch from None


def _expected_in_float64(name):
    model, inputs = copy.deepcopy(build(name))
    results = _step(model.double(), model, doubled(inputs))
    return {key: x.float() if x.dtype == torch.float64 else x for key, x in results.items()}


def _assert_close(actual, expected):
    assert actual.keys() == expected.keys(), f"only one side has {actual.keys() ^ expected.keys()}"
    scales = {key: _largest(value) for key, value in expected.items()}
    noise = _NOISE * max((s for key, s in scales.items() if key.startswith("gradient")), default=0)
    for key, value in expected.items():
        allowed = _TOLERANCE * scales[key] + noise * key.startswith("gradient")
        torch.testing.assert_close(
            actual[key],
            value,
            rtol=_TOLERANCE * value.is_floating_point(),
            atol=allowed,
            equal_nan=True,
            msg=lambda text, key=key: f"{key}: {text}",
        )


def _largest(tensor):
    if not tensor.is_floating_point():
        return 0
    ordinary = tensor[tensor.abs() < 1e30]  # Leaves out what stands for a mask.
    return ordinary.abs().max().item() if ordinary.numel() else 0
