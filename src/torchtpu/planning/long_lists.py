"""Splits an op on a long list of tensors into pieces that share their programs.

One program for the whole list takes a time to compile that grows faster than the list.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.graph.rules import Rule
from torchtpu.graph.signature import written_positions
from torchtpu.native.protocol import PlanRequest, Redirect, Split
from torchtpu.ops.kit.table import aten
from torchtpu.ops.kit.trees import tensors_in
from torchtpu.planning import validation

_LONGEST_WHOLE, _PIECE = 64, 8
_ELEMENT_BY_ELEMENT = ("_foreach_", "_fused_", "_amp_foreach_")

Pieces = list[list[int]]


def plan(rule: Rule, request: PlanRequest) -> Redirect | Split | None:
    given = request.arguments
    if not (given and isinstance(given[0], list)) or len(request.views) <= _LONGEST_WHOLE:
        return None
    length, name = len(given[0]), rule.variant.overloadpacket.__name__
    listed = (x for value in given if isinstance(value, list) for x in value)
    is_on_device = all(x.device.type == "tpu" for x in listed if isinstance(x, torch.Tensor))
    if length <= _LONGEST_WHOLE or not (rule.lowering and is_on_device):
        return None
    if rule.op in (aten.cat.default, aten.stack.default):
        validation.check_overlap(rule, given)
        return Redirect(_join_in_pieces) if _can_be_joined(rule, *given[:2]) else None
    lengths = {len(value) for value in given if isinstance(value, list) and value}
    returns = [str(result.type) for result in rule.variant._schema.returns]
    is_separable = name.startswith(_ELEMENT_BY_ELEMENT) and returns in ([], ["List[Tensor]"])
    if is_separable and lengths == {length}:
        return Split(_pieces(rule, request))
    return None


def _can_be_joined(rule: Rule, tensors: Sequence[torch.Tensor], dim: int) -> bool:
    """Otherwise the whole call is planned, so that its error names the right tensor."""
    if rule.op is aten.stack.default:
        return len({tensor.shape for tensor in tensors}) == 1
    shapes = {tuple(tensor.shape) for tensor in tensors if tensor.shape != (0,)}
    return len({(len(s), s[:dim], s[dim:][1:]) for s in shapes}) <= 1


def _join_in_pieces(op: OpOverload, given: Sequence[Any]) -> torch.Tensor:
    tensors, dim, *out = given
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    join = torch.stack if op.overloadpacket is aten.stack else torch.cat
    pieces = [
        join([x if x.dtype == dtype else x.to(dtype) for x in piece], dim)
        for piece in _cut(tensors)
    ]
    return torch.cat(pieces, dim, out=out[0] if out else None)


def _pieces(rule: Rule, request: PlanRequest) -> Pieces:
    """Elements of one kind go together, unless one writes a storage that another uses."""
    views = iter(request.views)
    by_argument = [
        [next(views) for tensor in tensors_in(value) if not tensor.is_cpu]
        for value in request.arguments
    ]
    columns = [own for own in by_argument if len(own) > 1]
    written = {storage for at in written_positions(rule) for _, storage in by_argument[at]}
    elements = list(zip(*columns, strict=True))
    users = collections.Counter(s for element in elements for s in {s for _, s in element})
    if any(users[storage] > 1 for storage in written):
        return _cut(range(len(elements)))
    kinds = collections.defaultdict(list)
    for index, element in enumerate(elements):
        kinds[*(located.access.digest for located, _ in element)].append(index)
    pieces = [piece for indices in kinds.values() for piece in _cut(indices)]
    leftovers = [index for piece in pieces if len(piece) < _PIECE for index in piece]
    return [piece for piece in pieces if len(piece) == _PIECE] + _cut(leftovers)


def _cut(items: Sequence[Any]) -> list[list[Any]]:
    return [list(items[at : at + _PIECE]) for at in range(0, len(items), _PIECE)]
