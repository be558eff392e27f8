"""Recurrent layers as one op each. PyTorch would run several for each time step."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtpu.device.overriding import override
from torchtpu.device.packing import Packing
from torchtpu.native.own_ops import recurrence

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def install() -> None:
    recurrence()
    for cell in _GATES:
        packet = getattr(torch.ops.aten, cell)
        override(packet.input, functools.partial(_on_padded, cell))
        override(packet.data, functools.partial(_on_packed, cell))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, order: int, is_active: Any, *tensors: Tensor) -> Any:
        ctx.layer, ctx.order = layer, order
        ctx.save_for_backward(is_active, *tensors)
        return tuple(recurrence()(tensors, is_active, *layer, order))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        found = _Recurrence.apply(ctx.layer, ctx.order + 1, *ctx.saved_tensors, *grads)
        return None, None, None, *found


class _Stack(NamedTuple):
    cell: str
    states: Sequence[Tensor]
    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool

    @classmethod
    def of(cls, cell: str, states: Any, *rest: Any) -> "_Stack":
        return cls(cell, states if cell == "lstm" else [states], *rest)

    @property
    def directions(self) -> int:
        return 1 + self.is_bidirectional

    @property
    def projects(self) -> bool:
        return self.states[0].size(2) != self.states[-1].size(2)

    def accepts(self, x: Tensor, batch: int) -> bool:
        tensors = x, *self.states, *self.weights
        if len(self.states) != 1 + (self.cell == "lstm") or any(s.dim() != 3 for s in self.states):
            return False
        return (
            all(t.device == x.device and t.numel() for t in tensors)
            and {*map(_dtype_of, tensors)} in [{dtype} for dtype in _FLOATS]
            and all(s.shape[:2] == (self.layers * self.directions, batch) for s in self.states)
            and [w.shape for w in self.weights] == self._weight_shapes(x.size(-1))
        )

    def _weight_shapes(self, features: int) -> list[tuple[int, ...]]:
        emitted, width = self.states[0].size(2), self.states[-1].size(2)
        rows, shapes = _GATES[self.cell] * width, []
        for inputs in [features, *[emitted * self.directions] * (self.layers - 1)]:
            own = [(rows, inputs), (rows, emitted), *[(rows,)] * 2 * self.has_biases]
            shapes += [*own, *[(emitted, width)] * self.projects] * self.directions
        return shapes

    def run(self, x: Tensor, is_active: Tensor | None) -> tuple[Tensor, ...]:
        layer = self.cell, self.directions, self.has_biases, self.projects
        count, finals = len(self.weights) // self.layers, []
        states = (s.chunk(self.layers) if self.layers > 1 else [s] for s in self.states)
        for number, first in enumerate(zip(*states, strict=True)):
            if number and self.dropout and self.is_training:
                x = torch.dropout(x, self.dropout, True)
            tensors = x, *first, *self.weights[number * count :][:count]
            x, *last = _Recurrence.apply(
                layer, 0, is_active, *(t.to(_dtype_of(t)) for t in tensors)
            )
            finals.append(last)
        return x, *(torch.cat(s) if self.layers > 1 else s[0] for s in zip(*finals, strict=True))


def _dtype_of(tensor: Tensor) -> torch.dtype:
    """Autocast treats a layer as it does a matrix product."""
    is_cast = torch.is_autocast_enabled("tpu") and tensor.dtype in _FLOATS[:-1]
    return torch.get_autocast_dtype("tpu") if is_cast else tensor.dtype


def _on_padded(cell: str, x: Tensor, *arguments: Any) -> Any:
    stack, batch_first = _Stack.of(cell, *arguments[:-1]), arguments[-1]
    if x.dim() != 3 or not stack.accepts(x, x.size(0 if batch_first else 1)):
        return None
    y, *states = stack.run(x.transpose(0, 1) if batch_first else x, None)
    return y.transpose(0, 1) if batch_first else y, *states


def _on_packed(cell: str, data: Tensor, batch_sizes: Tensor, *arguments: Any) -> Any:
    stack, packing = _Stack.of(cell, *arguments), Packing.of(data, batch_sizes)
    if packing is None or data.dim() != 2 or not stack.accepts(data, packing.is_active.shape[1]):
        return None
    y, *states = stack.run(packing.unpacked(data), packing.mask())
    return packing.packed(y), *states
