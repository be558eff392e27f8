"""A tensor goes to another process as a copy, since processes cannot share the device's memory."""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor


def _reduce(tensor: torch.Tensor) -> Any:
    # PyTorch refuses a tensor that is part of a graph, with its own words.
    if tensor.device.type != "tpu" or (tensor.requires_grad and not tensor.is_leaf):
        return reduce_tensor(tensor)
    data, is_parameter = pickle.dumps(tensor.detach().cpu()), type(tensor) is torch.nn.Parameter
    return _rebuild, (data, tensor.requires_grad, is_parameter)


def _rebuild(data: bytes, requires_grad: bool, is_parameter: bool) -> torch.Tensor:
    tensor: torch.Tensor = pickle.loads(data).to("tpu")
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


for _kind in (torch.Tensor, torch.nn.Parameter):
    ForkingPickler.register(_kind, _reduce)
