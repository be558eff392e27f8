"""Decides, once for each signature, how an op runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.graph import saved_plans, tracing
from torchtpu.graph.interpreter import (
    LoweringFailed,
    NeedsValues,
    ResizeNeeded,
    composite_kernel,
    stepwise_rule,
)
from torchtpu.graph.rules import Rule, rule_for, split_arguments
from torchtpu.graph.signature import Signature
from torchtpu.graph.views import Geometry
from torchtpu.native.protocol import Padding, Plan, PlanRequest, Precision, Record, Redirect, Resize
from torchtpu.ops.kit.padding import padding_rule_for
from torchtpu.ops.kit.table import GRAPHS, PLANNERS, Unsupported
from torchtpu.ops.kit.trees import tensors_in
from torchtpu.planning import complex128, expanded, fallback, long_lists, validation
from torchtpu.runtime.digest import digest
from torchtpu.runtime.notices import warn_once
from torchtpu.shapes import padded_plans
from torchtpu.shapes.places import Place


def make_plan(request: PlanRequest) -> Plan:
    op, given = request.op, request.arguments
    rule = rule_for(op)
    if expanded.applies(op, given):
        return Redirect(expanded.write)
    if stepwise := stepwise_rule(rule, rule.arguments(given)):
        validation.check_overlap(rule, given)
        return Redirect(functools.partial(_run_stepwise, stepwise.function))
    if in_pieces := long_lists.plan(rule, request):
        return in_pieces
    is_unfit = not rule.lowering or validation.is_foreach_across_devices(op, given)
    if is_unfit and (kernel := composite_kernel(op)):
        return Redirect(functools.partial(_call, kernel))
    validation.check_devices(rule, given)
    validation.check_overlap(rule, given)
    if complex128.is_copy_into(op, given):
        return Redirect(complex128.copy_through_host)
    if not (rule.lowering or rule.decomposition):
        return _on_host("it has no lowering")

    accesses = [(located.access, alias) for located, alias in request.views]
    with _as_runtime_errors(op):
        try:
            signature = Signature(rule, given, accesses, request.operand_leaves)
            return _traced_plan(signature, request)
        except Exception as error:
            if own := fallback.error_on_host(op, given, unless=error):
                raise own from None
            raise


@contextlib.contextmanager
def _as_runtime_errors(op: OpOverload) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:  # PyTorch's Python code asserts what its kernels check.
        raise RuntimeError(
            f"{op.name()} does not accept these arguments: {str(error) or 'a check failed'}. "
            "Check their shapes and dtypes."
        ) from error
    except LoweringFailed as error:
        raise RuntimeError(
            f"tpu cannot run {op.name()}, since {error}\nCheck the arguments' shapes and dtypes. "
            "If the CPU accepts them, report this as a bug in torchtpu, and run the op there."
        ) from error.__cause__


def _traced_plan(signature: Signature, request: PlanRequest) -> Plan:
    rule, op = signature.rule, request.op
    place, exact_because = None, None
    if request.padding is Padding.SEEK and padding_rule_for(rule.op):
        place = Place(op, tuple(tensor.meta.dim() for tensor in signature.tensors))

    def finished(plan: Plan, **changes: Any) -> Plan:
        changes["left_exact"] = [*place.left_exact] if place else []
        return dataclasses.replace(plan, **changes) if isinstance(plan, Record) else plan

    outs = tensors_in([signature.arguments[position] for position in rule.targets if rule.is_out])
    if outs and (resize := _resize(signature, outs, tensors_in(signature.inferred))).targets:
        return resize
    try:
        if own := PLANNERS.get(op):
            padded = own(signature, request)
        else:
            padded = padded_plans.plan(signature, request, place)
        if padded:
            return finished(padded)
    except (NeedsValues, ResizeNeeded, Unsupported) as no_rule:
        exact_because = str(no_rule) if padded_plans.has_padding(signature) else None
    try:
        return finished(
            exact_plan(signature, request.precision, request.check_finite),
            exact_because=exact_because,
        )
    except ResizeNeeded as needed:
        return _resize(signature, outs, needed.results)
    except (NeedsValues, Unsupported) as error:
        if op in GRAPHS:
            warn_once(f"graph {error}", f"A compiled graph runs op by op, since {error}.")
            return Redirect(functools.partial(_call, GRAPHS[op]))
        if isinstance(error, NeedsValues) and rule.decomposition:
            return Redirect(functools.partial(_run_stepwise, rule.decomposition))
        return _on_host(str(error))


def _resize(
    signature: Signature, outs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> Resize:
    numbers = {id(tensor.meta): index for index, tensor in enumerate(signature.tensors)}
    pairs = zip(outs, results, strict=False)
    return Resize(
        {
            numbers[id(t)]: Geometry.of(torch.empty_like(new))
            for t, new in pairs
            if t.shape != new.shape
        }
    )


def exact_plan(signature: Signature, precision: Precision, check_finite: bool) -> Record:
    settings = precision, check_finite
    signature.forget_tensors()
    return saved_plans.plan_for(
        digest(signature.description, *settings),
        lambda: tracing.trace(signature, signature.inferred, tracing.Buffers(signature), *settings),
    )


def _on_host(reason: str) -> Redirect:
    return Redirect(functools.partial(fallback.run_on_host, reason=reason))


def _call(function: Callable[..., Any], op: OpOverload, arguments: Sequence[Any]) -> Any:
    args, kwargs = split_arguments(op, arguments)
    return function(*args, **{name: value for name, value in kwargs.items() if value is not None})


def _run_stepwise(function: Callable[..., Any], op: OpOverload, given: Sequence[Any]) -> Any:
    rule = rule_for(op)
    with _as_runtime_errors(op):
        results = _call(function, rule.op, rule.arguments(given))
    return _deliver(rule, given, results) if rule.targets else results


def _deliver(rule: Rule, given: Sequence[Any], results: Any) -> Any:
    targets = [given[position] for position in rule.targets]
    for target, result in zip(tensors_in(targets), tensors_in(results), strict=True):
        validation.require_on_device(rule.variant.name(), "out", target)
        rule.check_dtypes(target, result)
        if target.shape != result.shape:
            torch._prims_common.wrappers._maybe_resize_out(target, result.shape)
        target.copy_(result)
    return targets[0] if len(targets) == 1 else targets
