"""Makes meta tensors be `tpu` tensors for a while.

The Python objects stay the same, so that modules, optimizers and closures need no conversion.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from torchtpu.graph.interpreter import storage_of
from torchtpu.graph.views import Geometry
from torchtpu.runtime.locations import is_users

_META, _TPU = torch.device("meta"), torch.device("tpu")


class MetaOnDevice(TorchFunctionMode):
    """`fill` gives a new `tpu` tensor its buffer, and is told the tensor that it stands for."""

    def __init__(self, fill: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        super().__init__()
        self._fill = fill
        self._storages: dict[int, torch.Tensor] = {}
        # Each adopted tensor, and an object that has its original contents meanwhile.
        self._swapped: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._made: Any = WeakIdKeyDictionary()
        self._first_address = torch.empty(1, device=_TPU).data_ptr()  # Addresses rise.

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        self._admit(_tensors_in((args, kwargs)))
        if kwargs and kwargs.get("device") in ("meta", _META):
            kwargs = kwargs | {"device": _TPU}
        result = function(*args, **(kwargs or {}))
        self._made.update((t, None) for t in _tensors_in(result) if t.device.type == _TPU.type)
        return result

    def _admit(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_meta:
                self.adopt(tensor)
            elif tensor.device.type == _TPU.type and 0 < _address(tensor) < self._first_address:
                raise ValueError(
                    "torchtpu.estimate would overwrite a real tpu tensor that the call uses. "
                    'Make the model and its inputs under `with torch.device("meta"):`.'
                )

    def adopt(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
            if tensor in self._made:
                return
            if storage_of(tensor) not in self._storages:
                length = tensor.untyped_storage().nbytes() // tensor.element_size()
                is_whole = Geometry.of(tensor).is_dense and tensor.numel() == length
                base = torch.empty_like(tensor, device=_TPU)
                base = base if is_whole else base.new_empty(length)
                self._fill(base, tensor)
                self._storages[storage_of(tensor)] = base
            other = torch.empty(0, dtype=tensor.dtype, device=_TPU).set_(
                self._storages[storage_of(tensor)].untyped_storage(),
                tensor.storage_offset(),
                tensor.shape,
                tensor.stride(),
            )
            torch._C._swap_tensor_impl(tensor, other.requires_grad_(tensor.requires_grad))
            self._swapped.append((tensor, other))
            self._made[tensor] = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Afterwards the tensors are as before, and those that the code made and kept are meta."""
        try:
            with self:
                yield
        finally:
            for tensor, original in self._swapped:
                torch._C._swap_tensor_impl(tensor, original)
                del self._made[tensor]
            for tensor in list(self._made):
                torch._C._swap_tensor_impl(tensor, as_meta(tensor))
            self._swapped.clear()
            self._storages.clear()


def reachable_tensors(*roots: Any) -> list[torch.Tensor]:
    """Those in the attributes, items and closures of the roots, and in their functions' globals."""
    seen, waiting = {}, list(roots)
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item
            waiting += _parts_of(item)
    return [item for item in seen.values() if issubclass(type(item), torch.Tensor)]


def _parts_of(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is types.FunctionType:
        cells = [cell for cell in item.__closure__ or () if types.CellType() != cell]
        names = item.__code__.co_names if is_users(item.__code__.co_filename) else ()
        return [*(cell.cell_contents for cell in cells), *map(item.__globals__.get, names)]
    if kind is types.MethodType:
        return item.__self__, item.__func__
    if kind is functools.partial:
        return item.func, item.args, item.keywords
    if issubclass(kind, dict | list | tuple):
        return item.values() if issubclass(kind, dict) else item
    # Other libraries' objects could lead to every tensor in the process.
    is_users_object = is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer) or is_users_object:
        return getattr(item, "__dict__", {}).values()
    return ()


def as_meta(tree: Any) -> Any:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device=_META, requires_grad=tensor.requires_grad)

    return tree_map_only(lambda leaf: torch.is_tensor(leaf) and not leaf.is_meta, convert, tree)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    """Not the fake ones that `torch.compile` works with."""
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and not is_fake(leaf)]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if torch._C._has_storage(tensor) else 0
