"""Chooses bounds for the sizes that no padded buffer decides, by the place that meets them."""

import collections
from collections.abc import Hashable

import torch
from torch._ops import OpOverload

from torchtpu.graph.views import Access
from torchtpu.native import core
from torchtpu.native.protocol import Operation
from torchtpu.runtime import events
from torchtpu.runtime.lru import Lru
from torchtpu.shapes import callers, formulas, policy
from torchtpu.shapes.buckets import bucket, has_batch
from torchtpu.shapes.choosing import FreeSize
from torchtpu.shapes.history import History

_places: Lru[Hashable, dict[Hashable, History]] = Lru(8192)
# The sizes that were exact until their dimension varied.
_outdated: set[int] = set()


def forget() -> None:
    """As if no op had been called."""
    _places.clear()
    _outdated.clear()
    policy.forget_lengths()
    core().forget_plans(None)


def is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


class Place:
    """One op, called from one line, within one module. An instance serves one call.

    Asked again about a size, it gives the same answer.
    """

    def __init__(self, op: OpOverload, ranks: tuple[int, ...]) -> None:
        self._op, self._caller, self._iteration = op, callers.current(), core().iteration()
        key = op, ranks, self._caller.key
        self._histories = _places.get(key) or _places.put(key, collections.defaultdict(History))
        self.left_exact: set[int] = set()

    def bounds_of_buffer(self, number: int, tensor: torch.Tensor, access: Access) -> list[int]:
        """For the op's tensor of this number. An axis that is padded keeps its bound."""
        shape = access.buffer.shape
        bounds = list(access.bounds or [0] * len(shape))
        is_upload = core().is_upload(tensor)
        if is_parameter(tensor) or (self._caller.node and not is_upload):
            return bounds
        if self._caller.node:  # Such as an index that the host kept.
            axes = (FreeSize((number, len(shape), axis), size) for axis, size in enumerate(shape))
            return [old or self._as_in_forward(x) for old, x in zip(bounds, axes, strict=True)]
        base = tensor if tensor._base is None else tensor._base
        is_new = is_upload or (access.is_blank and not self._caller.modules)
        inputs = [base.size(dim) for dim in policy.input_axes(base.dtype, base.dim())]
        # A mask's length is known from its upload. Other flags, such as those of beams, are none.
        is_flags = base.dtype == torch.bool and policy.setting() is not policy.Setting.ALWAYS
        inputs = [n for n in inputs if n > 1 and is_new and (not is_flags or n in policy.lengths)]
        sizes = [*map(formulas.value_of, shape)]
        may_be_input = inputs or (is_upload and not policy.lengths.keys().isdisjoint(sizes))
        is_input = may_be_input and not self._caller.is_models_own(tensor)
        policy.note_inputs(inputs if is_input else ())
        is_outermost = [*map(formulas.value_of, access.view.sizes[:1])] == sizes[:1]
        is_batch = is_outermost and has_batch(access.buffer.dtype, len(shape))
        for axis, size in enumerate(() if access.is_blank else shape):
            free = FreeSize(
                (number, len(shape), axis),
                size,
                is_batch=is_batch and axis == 0,
                may_count_rows=axis == 0 and len(shape) <= 2,
                may_be_length=bool(is_input) and is_upload,
            )
            is_ids = is_input and inputs == sizes[-1:] and axis == len(shape) - 1
            bounds[axis] = bounds[axis] or self._bound(free, is_upload, is_ids)
        return bounds

    def bound_of(self, free: FreeSize) -> int:
        if self._caller.node:
            return self._as_in_forward(free)
        is_weight = self._caller.is_building_module
        return self._bound(free._replace(may_be_length=False) if is_weight else free, True, False)

    def _as_in_forward(self, free: FreeSize) -> int:
        """All the autograd nodes of a kind are one place, so a new size there says nothing."""
        size, history = formulas.value_of(free.size), self._histories[free.name]
        is_fixed = size in history.exact and size not in _outdated
        bound, may_be_another = core().bound_in_forward(size)
        history.arrivals = history.arrivals or {size: self._iteration}
        is_unclear = may_be_another and size in history.arrivals
        if is_fixed or is_unclear or not (free.may_be_length and bound):
            return self._exact(size, history)
        formulas.require(Operation.FORWARD, free.size, bound)
        return bound

    def _bound(self, free: FreeSize, is_source: bool, is_ids: object) -> int:
        size, history = formulas.value_of(free.size), self._histories[free.name]
        is_first = not history.arrivals
        history.note(size, self._iteration, is_source)
        if history.varies and history.exact:
            self._tell(size, f"it has had the sizes {[*history.arrivals]}")
            core().forget_plans([*history.exact])
            _outdated.update(history.exact)
            history.exact.clear()
        length = policy.lengths.get(size)
        is_batch = free.is_batch and not free.may_count_rows
        may_be_length = free.may_be_length and not (is_batch and policy.pads_only_lengths(size))
        may_follow = is_ids or (may_be_length and size not in history.exact)
        if not (length and (history.varies or (length.spreads and may_follow))):
            return self._bucket(free, history) if history.varies else self._exact(size, history)
        if length.bound or not (is_ids or history.varies):
            formulas.require(Operation.LENGTH, free.size, length.bound)
        if is_first:
            self._tell(size, "it is the length of this step's inputs")
        return length.bound or self._bucket(free, history)

    def _exact(self, size: int, history: History) -> int:
        history.exact.add(size)
        self.left_exact.add(size)
        return 0

    def _bucket(self, free: FreeSize, history: History) -> int:
        bound = bucket(free.size, free.is_batch)
        is_batch = free.is_batch or free.may_count_rows
        return history.full_size if is_batch and free.size <= history.full_size < bound else bound

    def _tell(self, size: int, reason: str) -> None:
        events.note(events.Kind.PADDING, f"size {size} of {self._op.name()}", reason)
