"""OpInfo's samples with every dimension padded, and with NaN in the padding."""

import contextlib
import functools
import math
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from sweeps import exceptions, operators
from sweeps.cases import Case, NotApplicable, on_cpu
from sweeps.compare import assert_agree, copied, doubled, tensors_in
from torchtpu.native import core
from torchtpu.ops.kit import extents
from torchtpu.ops.kit.numerics import is_exact
from torchtpu.shapes import padded_plans
from torchtpu.shapes.recipe import ArgumentLayout
from torchtpu.shapes.repadding import repad

_CHECKS = ("float32", "int64", "bool", "gradient", "out", "in-place")


def cases():
    for suite, info in operators.entries():
        for case in operators.cases_of(suite, info, compare) if suite == "ops" else ():
            if case.check in _CHECKS and not exceptions.known_failure(case.entry, case.check):
                yield Case("padded", case.entry, case.check, case.trials)


def pad_everywhere(tensors):
    """Bounds differ from one tensor to the next, so that ops have to reconcile them."""
    for number, tensor in enumerate(t for t in tensors if not t.is_cpu):
        repad(tensor, {dim: size + 1 + number % 2 for dim, size in enumerate(tensor.shape)})


def _read_with_poison(layout, *arguments, read=ArgumentLayout.read):
    """With the values in its padding that are likeliest to show in a result."""
    x = read(layout, *arguments)
    return extents.masked(x, layout.dims, 99 if is_exact(x.dtype) else math.nan)


@contextlib.contextmanager
def poisoned():
    """Gives the ops that had padded plans."""
    planned = []

    def plan(signature, *rest, original=padded_plans.plan):
        found = original(signature, *rest)
        planned.extend([signature.rule.op] if found else [])
        return found

    own_digest = functools.partial(padded_plans.digest, "poisoned")  # So they share no program.
    with (
        torch.tpu.set_dynamic_shapes(True),
        mock.patch.multiple(padded_plans, plan=plan, digest=own_digest),
        mock.patch.object(ArgumentLayout, "read", _read_with_poison),
    ):
        core().forget_plans(None)
        yield planned


def compare(info, call, function):
    """The device at exact shapes is the second oracle, for random numbers, ties and rounding."""
    expected = on_cpu(function, *copied(call, "cpu"))
    arguments = operators.on_device(info, call)
    with poisoned() as planned:
        pad_everywhere(tensors_in(arguments))
        planned.clear()
        torch.manual_seed(0)
        actual = function(*arguments)
    values = info.name not in exceptions.UNINITIALIZED
    try:
        assert_agree(actual, expected, values=values, exact_run=lambda: function(*doubled(call)))
    except AssertionError:
        torch.manual_seed(0)
        exact = function(*operators.on_device(info, call))
        assert_agree(actual, tree_map_only(torch.Tensor, torch.Tensor.cpu, exact), values=values)
    if not planned:
        raise NotApplicable  # It has no rule, or nothing to pad.
