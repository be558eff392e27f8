"""Runs a program in each way, and shrinks it if one disagrees with the CPU."""

import contextlib
import dataclasses
import functools

import torch

from sweeps.cases import Case, NotApplicable
from sweeps.compare import TOLERANCES
from sweeps.fuzz import late_errors
from sweeps.fuzz.programs import generate
from sweeps.padded import poisoned

PROGRAMS, LOOPS = 2000, 200
# A sequence is fused once it has come round twice.
_FUSED_RUNS = 3


def cases(count=PROGRAMS):
    for seed in range(count):
        yield Case("fuzz", str(seed), "fuzz", functools.partial(_trials, seed))
    for seed in range(LOOPS):
        yield Case("fuzz", f"late-{seed}", "fuzz", functools.partial(_late_trials, seed))


def _late_trials(seed):
    yield lambda: late_errors.check(late_errors.generate(seed))


def _trials(seed):
    yield lambda: check(generate(seed))


def check(program):
    for way in ("strict", "fused", "compiled"):
        if _mismatch(program, way):
            smallest = _shrunk(program, way)
            error = AssertionError(f"{way}: {_mismatch(smallest, way)}")
            error.add_note(str(smallest))
            raise error


def _observed(program, function, n, device):
    """The results, the inputs afterwards, and the gradients."""
    inputs = program.arguments(n, device)
    mark = torch.tpu.mark_dynamic if device == "tpu" else torch._dynamo.maybe_mark_dynamic
    for description, tensor in zip(program.inputs, inputs, strict=True):
        for dim, size in enumerate(description.shape.split(",")):
            if program.is_padded and size.strip() == "n":
                mark(tensor, dim)
    results = function(*inputs)
    differentiable = [result for result in results if result.requires_grad]
    generator = torch.Generator().manual_seed(n)
    weights = [torch.randint(1, 4, r.shape, generator=generator).to(r) for r in differentiable]
    if differentiable:
        torch.autograd.backward(differentiable, weights)
    gradients = [torch.zeros(x.shape, dtype=x.dtype) if x.grad is None else x.grad for x in inputs]
    return [tensor.detach().cpu() for tensor in (*results, *inputs, *gradients)]


def _compare(program, way, device, **options):
    function = program.function()
    if way == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, **options)
    # Exact shapes share no program, so a second size would only repeat the first.
    for n in program.sizes if program.is_padded else program.sizes[:1]:
        try:
            expected = _observed(program, program.function(), n, "cpu")
        except Exception as error:
            raise NotApplicable from error
        for _ in range(_FUSED_RUNS if way == "fused" else 1):
            _assert_close(program, _observed(program, function, n, device), expected)
            torch.tpu.wait_for_compiles()


def _assert_close(program, actual, expected):
    """Errors carry over from the narrowest dtype in the program, and from its largest numbers."""
    named = [dtype for dtype in TOLERANCES if str(dtype) in program.source]
    dtypes = [torch.float32, *named, *(description.dtype for description in program.inputs)]
    tolerance = max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        limits = {}
        if theirs.is_floating_point() and theirs.numel():
            largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
            limits = {"rtol": 0, "atol": tolerance * max(1, largest)}
        describe = f"tensor {position}: {{}}".format
        torch.testing.assert_close(ours, theirs, equal_nan=True, msg=describe, **limits)


def _mismatch(program, way):
    padding = poisoned() if program.is_padded else torch.tpu.set_dynamic_shapes(False)
    try:
        with padding, torch.tpu.set_eager_mode("fused" if way == "fused" else "strict"):
            _compare(program, way, "tpu")
    except NotApplicable:
        return None
    except Exception as error:
        with contextlib.suppress(Exception):
            torch.tpu.synchronize()  # An error that is still to come is this program's.
        return None if way == "compiled" and _fails_when_compiled_on_cpu(program) else repr(error)
    return None


def _fails_when_compiled_on_cpu(program):
    """Then the fault is in PyTorch's tracing, and so on every device."""
    try:
        _compare(program, "compiled", "cpu", backend="aot_eager")
    except Exception:
        return True
    return False


def _shrunk(program, way):
    while smaller := next((p for p in _simpler(program) if _mismatch(p, way)), None):
        program = smaller
    return program


def _simpler(program):
    replace = functools.partial(dataclasses.replace, program)
    for position, line in reversed(list(enumerate(program.lines))):
        results = tuple(name for name in program.results if not line.startswith(f"{name} ="))
        yield replace(lines=_without(program.lines, position), results=results)
    for position in range(len(program.results)):
        yield replace(results=_without(program.results, position))
    if program.is_padded:
        yield replace(is_padded=False)
    for position, description in enumerate(program.inputs):
        for plain in ({"layout": "contiguous"}, {"has_specials": False}, {"requires_grad": False}):
            if (simpler := dataclasses.replace(description, **plain)) != description:
                before, after = program.inputs[:position], program.inputs[position + 1 :]
                yield replace(inputs=(*before, simpler, *after))


def _without(items, position):
    return items[:position] + items[position + 1 :]
