"""Chooses bounds for the sizes that no padded buffer decides, by the place that meets them."""

from collections.abc import Hashable, Iterable

import torch
from torch._ops import OpOverload

from torchtpu.graph.views import Access
from torchtpu.native import core
from torchtpu.ops.kit import extents
from torchtpu.ops.kit.extents import Dim
from torchtpu.runtime.digest import digest
from torchtpu.runtime.lru import Lru
from torchtpu.shapes import callers, policy, remembered, symbols
from torchtpu.shapes.buckets import bucket
from torchtpu.shapes.choosing import FreeSize
from torchtpu.shapes.history import History

_places: Lru[Hashable, tuple[int, dict[Hashable, History]]] = Lru(8192)
_MOST_FORWARD_SIZES = 4096
# The sizes that some place has stopped padding. They reach later places exact, and would look new
# there: each in turn would pad them and count them again, with a round of compiles for each.
_usual_sizes: set[int] = set()


class _ForwardPass:
    """The sizes that were padded since the last backward pass, with their bounds."""

    def __init__(self) -> None:
        self.bounds: dict[int, int] = {}
        # Where a place started the padding: its op, its name for the size, and the size.
        self.started: set[Hashable] = set()
        self.has_ended = False

    def resume(self) -> None:
        if self.has_ended or len(self.bounds) > _MOST_FORWARD_SIZES:
            self.bounds, self.started, self.has_ended = {}, set(), False

    def note(self, dims: Iterable[Dim]) -> None:
        for dim in filter(extents.is_padded, dims):
            self.bounds |= {int(f.size): f.length for f in dim if f.size is not None}
            self.bounds[int(extents.size_of(dim))] = extents.length_of(dim)


_forward = _ForwardPass()


class Place:
    """One op, called from one line, within one module. An instance serves one call."""

    def __init__(self, op: OpOverload, ranks: tuple[int, ...]) -> None:
        self._op, self._caller = op, callers.current()
        if self._caller.node:
            _forward.has_ended = True
        else:
            _forward.resume()
        key = op, ranks, self._caller.key
        known = _places.get(key)
        self._name, self._histories = known or _places.put(
            key, (digest(op.name(), ranks, self._caller.name), {})
        )
        # Whether the place must see the call again in the next iteration, to count its sizes.
        self.is_undecided = False

    def bounds_of_buffer(self, number: int, tensor: torch.Tensor, access: Access) -> list[int]:
        """For the op's tensor of this number. An axis that is padded keeps its bound."""
        shape, is_input = access.buffer.shape, self._is_input(tensor, access)
        bounds = list(access.bounds or [0] * len(shape))
        if is_input:
            axes = policy.input_axes(tensor.dtype, tensor.dim())
            policy.note_input_sizes(tensor.shape[axis] for axis in axes)
        is_source = core().is_upload(tensor)
        has_batch = len(shape) > 1 and access.view.sizes[:1] == shape[:1]
        for axis, size in enumerate(() if access.is_blank else shape):
            free = FreeSize((number, len(shape), axis), size, is_batch=has_batch and axis == 0)
            free = free._replace(may_count_rows=axis == 0 and len(shape) <= 2)
            bounds[axis] = bounds[axis] or self._learned(free, is_source, is_input)
        return bounds

    def bound_of(self, free: FreeSize) -> int:
        may_be_input = not self._caller.is_building_module
        return symbols.stated_bound(free) or self._learned(free, True, may_be_input)

    def note_layouts(self, dims: Iterable[Dim]) -> None:
        """Those that the call ended up with."""
        if not self._caller.node:
            _forward.note(dims)

    def _is_input(self, tensor: torch.Tensor, access: Access) -> bool:
        caller = self._caller
        if (
            policy.setting() is not policy.Setting.ALWAYS
            or caller.node
            or caller.is_building_module
        ):
            return False
        is_new = not caller.modules if access.is_blank else core().is_upload(tensor)
        return is_new and not access.bounds and not caller.owns(tensor)

    def _learned(self, free: FreeSize, is_source: bool, may_be_input: bool) -> int:
        if free.may_count_rows and (announced := policy.announced_bound(free.size)):
            return announced
        size, history = free.size, self._history(free.name)
        if size in _usual_sizes and not (is_source or history.varies):
            return 0
        in_forward = _forward.bounds.get(size) or history.backward_bounds.get(size, 0)
        if self._caller.node and not in_forward:
            # All the nodes of a kind are one place, so a new size there says little by itself.
            history.note_unpadded(size, core().iteration())
            return 0
        self._note(history, free, is_source, may_be_input and policy.is_input_size(size))
        if not history.pads(size):
            return 0
        _forward.started.add((self._op, free.name, size))
        self.is_undecided |= history.is_counting_uses
        if self._caller.node:
            history.backward_bounds[size] = in_forward
            return in_forward
        return (history.follows_marks and policy.marked_bound(size)) or bucket(size, free.is_batch)

    def _note(
        self, history: History, free: FreeSize, is_source: bool, looks_like_input: bool
    ) -> None:
        size, before = free.size, (history.varies, len(history.fixed))
        # Places that make the same call share a plan, so this one may have missed the first size.
        history.varies |= history.is_new and (self._op, free.name, size) in _forward.started
        history.note(size, core().iteration(), is_source, looks_like_input)
        _usual_sizes.update(history.usual)
        history.follows_marks &= bool(policy.marked_bound(size)) or size in history.fixed
        is_asked_for = history.follows_marks or policy.setting() is policy.Setting.ALWAYS
        if is_asked_for and history.pads(size):
            history.keep_padding()
        if history.varies and before != (True, len(history.fixed)):
            remembered.keep(digest(self._name, free.name), history.lesson)
            core().forget_unsettled_plans()  # They were made for what was known before.

    def _history(self, name: Hashable) -> History:
        if name not in self._histories:
            self._histories[name] = History(remembered.recall(digest(self._name, name)))
        return self._histories[name]
