"""The Python state that a step has used, each part as it was when the step first came to it.

An object is *old* if it was found in a holder that is older than the step. All others were made
by the step, so whatever they hold came from old ones, or from its arguments.
"""

import collections
import ctypes
import dataclasses
import functools
import gc
import sys
import threading
import traceback
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.hooks import RemovableHandle

from torchtpu.capture import natives
from torchtpu.capture.natives import Kind, kind_of

ABSENT: Any = object()
# Each replay compares these, and so a step that uses more is not replayed.
_MOST_ITEMS, _MOST_BYTES = 1 << 16, 1 << 22
_ATOMS = frozenset((type(None), bool, int, float, str, bytes, torch.dtype, torch.device))
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_NOT_USERS = frozenset(("torch", "torchtpu", *sys.stdlib_module_names))
_SETTABLE_IN_C = ("__defaults__", "__kwdefaults__", "__code__", "default_factory")
_TENSOR_ATTRIBUTES = ("_version", "retains_grad")


class Unseen(Exception):
    """The step depends on something that cannot be guarded. The message completes "since it"."""


@dataclasses.dataclass(eq=False, slots=True)
class Holder:
    """An item of a dict or a list, a closure's cell, or an attribute that C code keeps."""

    owner: Any
    key: Any
    name: str
    # Where it was written, or else first used.
    line: str
    is_attribute: bool = False
    value: Any = ABSENT
    is_used_outside_optimizer: bool = False

    def get(self) -> Any:
        owner, key = self.owner, self.key
        if self.is_attribute:
            return _attribute(owner, key)
        if type(owner) is types.CellType:
            return _attribute(owner, "cell_contents")
        if issubclass(type(owner), dict):
            return dict.get(owner, key, ABSENT)
        return list.__getitem__(owner, key) if key < list.__len__(owner) else ABSENT

    def put(self, value: Any) -> None:
        if self.is_attribute:
            object.__setattr__(self.owner, self.key, value)
        elif type(self.owner) is types.CellType:
            self.owner.cell_contents = value
        else:
            base: Any = dict if issubclass(type(self.owner), dict) else list
            base.__setitem__(self.owner, self.key, value)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return ABSENT


class Probe(NamedTuple):
    """For state that has to be asked for, and compared by value."""

    ask: Callable[[], Any]
    answer: Any
    name: str
    line: str
    # The id of what it asks about.
    subject: int


class Container(NamedTuple):
    """A dict or a list of which all items are holders."""

    items: Any
    keys: list[Any]
    name: str
    line: str


class OldTensor(NamedTuple):
    tensor: torch.Tensor
    name: str
    version: int
    is_leaf: bool
    grad: torch.Tensor | None


def users_line(frame: types.FrameType) -> str:
    """The innermost line that is neither PyTorch's, nor ours, nor Python's own."""
    for each, line in traceback.walk_stack(frame):
        if str(each.f_globals.get("__name__")).partition(".")[0] not in _NOT_USERS:
            return f"{each.f_code.co_filename}:{line}"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def keys_of(container: Any) -> list[Any]:
    if issubclass(type(container), dict):
        return [*dict.keys(container)]
    return [*range(list.__len__(container))]


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def wrapped_tensors(value: Any) -> list[torch.Tensor]:
    """Those within a subclass such as DTensor. A plain tensor has none."""
    names = value.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(value) else ()
    return [part for name in names if torch.is_tensor(part := getattr(value, name))]


class State:
    def __init__(self) -> None:
        # Of each old object, by its id.
        self.names: dict[int, str] = {}
        self.objects: list[Any] = []
        self.found_twice: set[int] = set()
        # The ids of some that were seen to be made. No old object can ever have had one of these.
        self.new: set[int] = set()
        self.holders: dict[tuple[int, Hashable], Holder] = {}
        self.containers: dict[int, Container] = {}
        self.probes: dict[Hashable, Probe] = {}
        self.tensors: dict[int, OldTensor] = {}
        self.with_used_grad: set[int] = set()
        # The ids of the tensors that may be new in each call.
        self.given: set[int] = set()
        # The functions by which it has read PyTorch's settings.
        self.settings: set[Callable[[], Any]] = set()
        # Within an optimizer's step, whose settings a replay follows.
        self.is_in_optimizer = False
        self.used_outside_optimizer: set[int] = set()
        self._classes: dict[type, list[dict[str, Any]]] = {}
        self._opened: set[tuple[int, bool, bool]] = set()
        self.move_to(None)

    def move_to(self, frame: types.FrameType | None, writes: bool = False) -> None:
        """What follows is the doing of the frame's present instruction."""
        self._frame, self._writes, self._line = frame, writes, ""

    def _here(self) -> str:
        self._line = self._line or (users_line(self._frame) if self._frame else "")
        return self._line

    def forget(self) -> None:
        """Lets go of all objects."""
        vars(self).update(vars(State()))

    def find(self, value: Any, name: str) -> None:
        """The value is old."""
        kind = type(value)
        if kind in _ATOMS or value is ABSENT:
            return
        if id(value) in self.names:
            self.found_twice.add(id(value))
            return
        self.names[id(value)] = name
        self.objects.append(value)
        if kind is types.MethodType:
            self._find_all((value.__self__, value.__func__), name)
        elif issubclass(kind, functools.partial):
            self._find_all((value.func, value.args, value.keywords), name)
        elif kind is types.BuiltinMethodType:
            self.find(value.__self__, name)
        elif kind in (property, staticmethod, classmethod):
            self._find_all((_attribute(value, part) for part in ("fget", "__func__")), name)
        elif kind_of(kind) is Kind.TUPLE:
            self._find_all(natives.native_base(kind).__iter__(value), name)  # type: ignore[attr-defined]
        elif kind_of(kind) is Kind.TENSOR:
            with torch._C.DisableTorchFunction():
                self._find_tensor(value, name)

    def _find_all(self, values: Iterable[Any], name: str) -> None:
        for value in values:
            self.find(value, name)

    def _find_tensor(self, tensor: torch.Tensor, name: str) -> None:
        is_leaf = tensor.is_leaf
        grad = tensor.grad if is_leaf else None
        self.tensors[id(tensor)] = OldTensor(tensor, name, version_of(tensor), is_leaf, grad)
        if tensor.requires_grad:
            for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
                self.find(hooks, f"a hook of {name}")
                self.use(hooks)
        if is_traceable_wrapper_subclass(tensor):
            for part in tensor.__tensor_flatten__()[0]:
                self.attribute(tensor, part)
        elif tensor.is_cpu and tensor.layout == torch.strided:
            # Its version would miss a write through NumPy or `.data`.
            self._require_small(tensor.untyped_storage().nbytes(), _MOST_BYTES, name)
            self.probe(id(tensor), functools.partial(_bytes_of, tensor), name, tensor)

    def holder(self, owner: Any, key: Any, name: str, is_attribute: bool = False) -> Any:
        """Gives what the holder held when it was first used."""
        identity = id(owner), key if type(key) in _ATOMS else (id(key),)
        if (holder := self.holders.get(identity)) is None:
            holder = self.holders[identity] = Holder(owner, key, name, self._here(), is_attribute)
            holder.value = holder.get()
            self.find(holder.value, name)
        elif self._writes:
            holder.line = self._here()
        if not self.is_in_optimizer:
            holder.is_used_outside_optimizer = True
        return holder.value

    def had_items(self, container: Any) -> bool:
        """Whether it may have had some before the step."""
        owned = [p for (owner, _), p in self.holders.items() if owner == id(container)]
        is_listed = id(container) in self.containers
        return not is_listed or any(holder.value is not ABSENT for holder in owned)

    def probe(self, key: Hashable, ask: Callable[[], Any], name: str, subject: Any = None) -> Any:
        if key not in self.probes:
            self.probes[key] = Probe(ask, ask(), name, self._here(), id(subject))
        return self.probes[key].answer

    def use_class(self, kind: type) -> list[dict[str, Any]]:
        """Python looks up special methods unseen, so a class is guarded whole. Gives its dicts."""
        if kind not in self._classes:
            dicts = self._classes[kind] = []
            for base in kind.__mro__:
                dicts += gc.get_referents(type.__getattribute__(base, "__dict__"))
                if natives.can_change(base) and base is not RemovableHandle:  # It counts hooks.
                    self.find(dicts[-1], base.__name__)
                    self._list_items(dicts[-1], "{}.{}")
        return self._classes[kind]

    def attribute(self, owner: Any, name: str) -> Any:
        """It is read or written. Gives the old value that is found, if Python's own rules apply."""
        if type(owner) is super:
            self.use_class(owner.__self_class__)  # type: ignore[attr-defined]
            return self.attribute(owner.__self__, name)  # type: ignore[attr-defined]
        kind = type(owner)
        # A function that the step has made may still share these with older code.
        if kind is types.FunctionType and name == "__globals__":
            return self.find(owner.__globals__, "a global")
        if kind is types.CellType and id(owner) not in self.new:
            return self.holder(owner, None, "a variable of a closure")
        members = self.use_class(kind)
        if issubclass(kind, type):
            members = self.use_class(owner)
        member = next((each[name] for each in members if name in each), ABSENT)
        is_module = issubclass(kind, types.ModuleType)
        if id(owner) in self.given and name in vars(owner) and not name.startswith("_"):
            raise Unseen(f"uses the attribute {name} of a tensor that it is given")
        if type(member) is property and not natives.is_pybind_method(member.fget):
            self.use(member.fget)  # If it is written in C, no frame will show what it reads.
        if issubclass(kind, type) or not (is_module or id(owner) in self.names):
            return member
        state = kind_of(kind)
        if state is Kind.HIDDEN:
            raise self._hidden(owner)
        if state is Kind.ARRAY:
            self.use(owner)
        if (
            state is Kind.DICT and member is ABSENT
        ):  # Its `__getattr__` may be the dict's own `get`.
            self.item(owner, name)
        label = f"{owner.__name__ if is_module else kind.__name__}.{name}"
        if issubclass(kind, threading.local):
            return self._local_attribute(owner, name, label)
        if name == "__dict__":
            return self.find(_attribute(owner, name), kind.__name__)
        if type(member) in _DESCRIPTORS:
            return self._descriptor(owner, name, label, member)
        own = _attribute(owner, "__dict__") if kind.__dictoffset__ else ABSENT
        value = self.holder(own, name, label) if issubclass(type(own), dict) else ABSENT
        return member if value is ABSENT else value

    def _descriptor(self, owner: Any, name: str, label: str, member: Any) -> Any:
        is_member = type(member) is types.MemberDescriptorType
        is_slot = is_member and natives.can_change(member.__objclass__)
        if member.__objclass__ is torch._C.TensorBase:  # A replay watches its layout and hooks.
            if name == "grad":
                self.with_used_grad.add(id(owner))
            elif name in _TENSOR_ATTRIBUTES:
                self.probe((id(owner), name), functools.partial(getattr, owner, name), label)
        elif is_slot or name in _SETTABLE_IN_C:
            return self.holder(owner, name, label, is_attribute=True)
        else:
            self.find(_attribute(owner, name), label)
        return ABSENT

    def _local_attribute(self, local: Any, name: str, label: str) -> Any:
        def ask() -> Any:
            return Identical(vars(local) if name == "__dict__" else vars(local).get(name, ABSENT))

        self.find(value := self.probe((id(local), name), ask, label).value, label)
        return value

    def item(self, container: Any, key: Any) -> Any:
        """One item is looked up or written. Gives the old value, or else its old container."""
        if type(container) is types.MappingProxyType:
            container = gc.get_referents(container)[0]
        if (name := self.names.get(id(container))) is None:
            return ABSENT
        kind = kind_of(type(container))
        if kind is Kind.DICT and type(key) in (str, bytes, int):
            return self.holder(container, key, f"{name}[{key!r}]")
        self.use(container, is_deep=type(key) is slice)
        return container

    def use(self, value: Any, is_deep: bool = True) -> None:
        """C code gets the value, and may read or change its items. If deep, theirs too."""
        if type(value) in _ATOMS:
            return None
        kind = kind_of(type(value))
        if kind is Kind.FUNCTION:
            return self._use_function(value)
        if (name := self.names.get(id(value))) is None:
            if kind is Kind.ITERABLE and type(value) is types.MappingProxyType:
                self.use(gc.get_referents(value)[0], is_deep)
            return None
        if (visit := (id(value), is_deep, self.is_in_optimizer)) in self._opened:
            return None
        self._opened.add(visit)
        if not self.is_in_optimizer:
            self.used_outside_optimizer.add(id(value))
        self.use_class(type(value))
        for part in self._parts(value, kind, name):
            if is_deep:
                self.use(part)
        return None

    def use_wholly(self, value: Any, depth: int = 8) -> None:
        """It may be printed or compared, which also looks into namespaces and new containers."""
        self.use(value)
        kind = kind_of(type(value))
        if kind is Kind.NAMESPACE:
            self.attribute(value, "__dict__")
        if depth and kind in (Kind.NAMESPACE, Kind.DICT, Kind.LIST, Kind.TUPLE):
            for part in gc.get_referents(value):
                self.use_wholly(part, depth - 1)

    def _parts(self, value: Any, kind: Kind, name: str) -> Iterable[Any]:
        base: Any = natives.native_base(type(value)) if kind is not Kind.NOWHERE else object
        match kind:
            case Kind.DICT | Kind.LIST:
                return self._list_items(value, "{}[{!r}]")
            case Kind.TUPLE:
                return base.__iter__(value)
            case Kind.ITERABLE:
                self._require_small(base.__len__(value), _MOST_ITEMS, name)
                self._find_all(items := self._probe_items(value, base), name)
                return items
            case Kind.ARRAY if not value.dtype.hasobject:
                self._require_small(value.nbytes, _MOST_BYTES, name)
                self.probe(id(value), lambda: (value.dtype, value.shape, value.tobytes()), name)
            case Kind.GENERATOR if (
                value.device.type == "cpu" and value is not torch.default_generator
            ):
                self.probe(id(value), lambda: value.get_state().numpy().tobytes(), name)
            case Kind.ARRAY | Kind.HIDDEN:
                raise self._hidden(value)
        return ()

    def _use_function(self, function: Any) -> None:
        """C code may call it with arguments that we do not see."""
        if issubclass(type(function), functools.partial):
            for part in (function.func, function.args, function.keywords):
                self.use(part)
        elif not natives.is_pure(function) or function in (
            getattr,
            setattr,
            delattr,
            hasattr,
            vars,
        ):
            raise Unseen(f"passes on {function.__qualname__}()")
        else:
            self.use(getattr(function, "__self__", None))

    def _list_items(self, container: Any, label: str) -> list[Any]:
        name = self.names[id(container)]
        if id(container) not in self.containers:
            self._require_small(len(keys := keys_of(container)), _MOST_ITEMS, name)
            self.containers[id(container)] = Container(container, keys, name, self._here())
            if issubclass(type(container), collections.OrderedDict) and len(keys) > 1:
                self._probe_items(container, collections.OrderedDict)
        keys = self.containers[id(container)].keys
        names = (label.format(name, key) if type(key) is str else name for key in keys)
        self._find_all(keys, name)
        return [*keys, *(self.holder(container, *each) for each in zip(keys, names, strict=True))]

    def _probe_items(self, container: Any, base: Any) -> list[Any]:
        def ask() -> list[Identical]:
            return [*map(Identical, base.__iter__(container))]

        found = self.probe(id(container), ask, self.names[id(container)], container)
        return [each.value for each in found]

    def _hidden(self, value: Any) -> Unseen:
        name, kind = self.names[id(value)], type(value)
        if "random" in kind.__module__:
            return Unseen("draws random numbers on the host")
        return Unseen(f"uses {name}, a {kind.__name__} whose state is hidden")

    @staticmethod
    def _require_small(size: int, most: int, name: str) -> None:
        if size > most:
            raise Unseen(f"uses {name}, which is too large to compare before each call")


def _bytes_of(tensor: torch.Tensor) -> bytes:
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, float):
        return repr(first) == repr(second)
    return isinstance(first, natives.PLAIN) and bool(first == second)


class Identical:
    """Equal to another that has the same object, or an equal plain value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return is_same(self.value, other.value)
