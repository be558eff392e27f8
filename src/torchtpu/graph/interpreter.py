"""Evaluates ops on meta tensors that stand for JAX arrays.

Each storage maps to an array, and views stay metadata, as on the device itself. That lets a
decomposition or a compiled graph use views and mutation and still become one pure function.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from torchtpu.graph import meta, transcript, views
from torchtpu.graph.rules import Rule, join_arguments, rule_for, split_arguments
from torchtpu.graph.views import Geometry
from torchtpu.native.protocol import BufferType
from torchtpu.ops.kit import context, table
from torchtpu.ops.kit.number_checks import HostOperand
from torchtpu.ops.kit.numerics import cast
from torchtpu.ops.kit.rounding import rounded
from torchtpu.ops.kit.table import Unsupported, aten, require
from torchtpu.ops.kit.trees import leaves, map_leaves, tensors_in
from torchtpu.runtime.dtypes import jax_dtype, torch_dtype

_IGNORED_KEYWORDS = ("layout", "device", "pin_memory", "memory_format", "generator", "non_blocking")
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_UNINITIALIZED = (
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)


class NeedsValues(Exception):
    """The code reads a tensor's values, so it cannot become one node."""


class LoweringFailed(Exception):
    """Either the call is a bad one that nothing refused, or the lowering has a bug."""


@dataclasses.dataclass
class _Stored:
    """A storage's contents: `array` holds the elements of `base`, which also keeps it alive."""

    base: torch.Tensor
    array: Array


class Interpreter(TorchDispatchMode):
    def __init__(self, effects: context.Effects) -> None:
        super().__init__()
        self.effects = effects
        self.written: set[int] = set()
        # By the id of the `Operand` or the meta tensor that stands for each.
        self.operands: dict[int, HostOperand] = {}
        self._unwrapped: list[meta.Operand] = []
        self._storages: dict[int, _Stored] = {}
        self._decomposing: list[OpOverload] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off already.

    def bind(self, tensor: torch.Tensor, array: Array) -> torch.Tensor:
        transcript.note("bind", tensor)
        self._storages[storage_of(tensor)] = _Stored(tensor.detach(), array)
        return tensor

    def new(self, array: Array) -> torch.Tensor:
        tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="meta")
        return self.bind(tensor, array)

    def operand_in(self, wrapped: torch.Tensor) -> meta.Operand:
        """The Python number that a 0-d CPU tensor stands for."""
        source = self.operands[id(wrapped)]
        self._unwrapped.append(operand := meta.Operand(source.example, source.array))
        self.operands[id(operand)] = source
        return operand

    def read(self, tensor: torch.Tensor) -> Array:
        transcript.note("read", tensor)
        if tensor.numel() == 0:
            return jnp.zeros(tuple(tensor.shape), jax_dtype(tensor.dtype))
        if not tensor.is_meta:
            constant = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
            data = constant.view(torch.uint8).numpy().view(jax_dtype(tensor.dtype))
            transcript.note_constant(data.tobytes())
            return jnp.asarray(data.reshape(tensor.shape).copy())
        stored = self._stored(tensor)
        if _same_view(stored.base, tensor):
            return stored.array
        located, buffer = _locate(stored, tensor)
        return views.read(located.access, buffer, located.starts)

    def write(self, tensor: torch.Tensor, array: Array) -> None:
        transcript.note("write", tensor)
        if tensor.numel() == 0:
            return
        stored = self._stored(tensor)
        self.written.add(storage_of(tensor))
        array = cast(array, jax_dtype(tensor.dtype))
        if _same_view(stored.base, tensor):
            stored.array = array
            return
        (access, starts, _), buffer = _locate(stored, tensor)
        buffer = views.write(access, buffer, starts, array)
        whole = views.locate(access.written_type, Geometry.of(stored.base), 0)
        stored.array = views.read(whole.access, buffer, whole.starts)

    def _stored(self, tensor: torch.Tensor) -> _Stored:
        if storage_of(tensor) not in self._storages:
            raise NeedsValues("a constant tensor was made on the device")
        return self._storages[storage_of(tensor)]

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call Python code that uses PyTorch's ops."""
        _push_mode(self)  # `with` would also set flags that every thread sees.
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        arguments = join_arguments(op, args, kwargs)
        if any(tensor.device.type == "tpu" for tensor in tensors_in(arguments)):
            return op(*args, **kwargs)  # From a finalizer, which may run at any point.
        packet = op.overloadpacket
        if op.is_view and op.namespace == "prims" and (view := rule_for(op).decomposition):
            return self.run(view, *args, **kwargs)
        if table.has_kernel(op, "CompositeImplicitAutograd") and op not in table.LOWERINGS:
            if not op.is_view:
                transcript.note_outside_code()
            return self.run(op.decompose, *args, **kwargs)
        if is_view(op) or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if packet in _UNINITIALIZED:
            args, kwargs = split_arguments(op, meta.examples(op, arguments))
            _note_call(op, arguments, blank := op(*args, **kwargs))
            return self._blank(blank)
        if op is aten._local_scalar_dense.default:
            if args[0].is_meta:
                raise NeedsValues("a value is read")
            return op(*args)
        rule = rule_for(op)
        if stepwise := stepwise_rule(rule, rule.arguments(arguments)):
            args, kwargs = split_arguments(rule.op, rule.arguments(arguments))
            results = self.run(stepwise.function, *args, **kwargs)
        else:
            inferred = meta.infer(rule, rule.arguments(arguments))
            results = self._evaluate(rule, rule.arguments(arguments), inferred)
        outs = [arguments[position] for position in rule.targets if rule.is_out]
        for out, result in zip(tensors_in(outs), tensors_in(results), strict=False):
            if out.numel() == 0 and out.shape != result.shape:
                self._blank(out.resize_(result.shape))
        return self._deliver(rule, arguments, results)

    def _blank(self, tensor: torch.Tensor) -> torch.Tensor:
        base = tensor
        if not Geometry.of(tensor).is_dense:
            base = tensor.as_strided([Geometry.of(tensor).span], [1])
        self.bind(base, jnp.zeros(tuple(base.shape), jax_dtype(base.dtype)))
        return tensor

    def apply(self, rule: Rule, given: Sequence[Any], inferred: Any) -> Any:
        """Evaluate `rule.variant`. `inferred` is what `meta.infer` said of the call."""
        return self._deliver(rule, given, self._evaluate(rule, rule.arguments(given), inferred))

    def _deliver(self, rule: Rule, given: Sequence[Any], results: Any) -> Any:
        if not rule.targets:
            return results
        targets = [given[position] for position in rule.targets]
        for target, result in zip(tensors_in(targets), tensors_in(results), strict=True):
            if rule.is_out and target.shape != result.shape:
                raise ResizeNeeded(tensors_in(results))
            require(
                target.shape == result.shape,
                f"{rule.variant.name()}: output with shape {list(target.shape)} doesn't match the "
                f"broadcast shape {list(result.shape)}",
            )
            rule.check_dtypes(target, result)
            self.write(target, self.read(result))
        count = len(rule.variant._schema.returns)
        return None if count == 0 else targets[0] if count == 1 else tuple(targets)

    def _evaluate(self, rule: Rule, arguments: list[Any], inferred: Any) -> Any:
        _note_call(rule.op, arguments, inferred)
        outputs = [*tensors_in(inferred), *tensors_in([arguments[i] for i in rule.mutated])]
        if inferred is not meta.UNKNOWN and outputs and not any(t.numel() for t in outputs):
            return inferred
        if rule.lowering:
            try:
                return self._lower(rule, rule.lowering, arguments, inferred)
            except Unsupported:
                if not rule.decomposition or any(
                    isinstance(a, meta.Operand) for a in leaves(arguments)
                ):
                    raise
        return self._decompose(rule, arguments, inferred)

    def _lower(
        self, rule: Rule, lowering: table.Lowering, arguments: list[Any], inferred: Any
    ) -> Any:
        returns = rule.op._schema.returns
        is_new = [entry.alias_info is None for entry in returns]
        mutated = [arguments[position] for position in rule.mutated]
        expected = (
            [None] * len(returns) if inferred is meta.UNKNOWN else _as_list(inferred, len(returns))
        )
        new = [item for item, keep in zip(expected, is_new, strict=True) if keep]
        values = map_leaves(self._value_of, arguments)
        tensors = {id(v): a for v, a in zip(values, arguments, strict=True) if torch.is_tensor(a)}
        args, kwargs = split_arguments(rule.op, values)
        kwargs = {name: value for name, value in kwargs.items() if name not in _IGNORED_KEYWORDS}
        examples = map_leaves(meta.example_of, arguments)
        outputs = leaves([new, mutated])
        flat = iter(leaves(values))
        sources = map_leaves(lambda leaf: self.operands.get(id(leaf), next(flat)), arguments)
        call = context.Call(rule.variant.name(), examples, outputs, self.effects, tensors, sources)
        try:
            with context.lowering_of(call):
                returned = _as_list(lowering.function(*args, **kwargs), len(new) + len(mutated))
            created = [self._create(a, m) for a, m in zip(returned, new, strict=False)]
            for target, array in zip(mutated, returned[len(new) :], strict=True):
                if target is not None and array is not None:
                    for tensor, item in zip(leaves(target), leaves(array), strict=False):
                        self.write(tensor, _finished(item, tensor))
        except (table.BadCall, Unsupported, LoweringFailed):
            raise
        except NotImplementedError as error:  # JAX's way to say that it lacks a case.
            raise Unsupported(f"{type(error).__name__}: {error}") from error
        except Exception as error:
            raise LoweringFailed(
                f"its lowering of {rule.op.name()} raised {type(error).__name__}: {error}"
            ) from error
        results = [created.pop(0) if keep else mutated.pop(0) for keep in is_new]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _value_of(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.read(leaf)
        if isinstance(leaf, meta.Operand):
            return leaf.array
        return jax_dtype(leaf) if isinstance(leaf, torch.dtype) else leaf

    def _create(self, array: Any, like: Any) -> Any:
        """A new tensor for `array`, with the dtype and strides of `like` if that is a tensor."""
        if isinstance(array, list | tuple):
            likes = like if like is not None else [None] * len(array)
            return [self._create(item, other) for item, other in zip(array, likes, strict=True)]
        if array is None or isinstance(array, int):
            return array
        if isinstance(like, torch.Tensor):
            return self.bind(torch.empty_like(like, device="meta"), _finished(array, like))
        return self.new(rounded(array))

    def _decompose(self, rule: Rule, arguments: list[Any], inferred: Any) -> Any:
        # The composite is what eager code runs. It may come back here through an `out=` variant.
        functions = [f for f in (composite_kernel(rule.op), rule.decomposition) if f]
        if rule.op.namespace == "prims":
            functions = functions[-1:]
        if len(functions) <= (depth := self._decomposing.count(rule.op)):
            raise Unsupported(f"{rule.op.name()} has no lowering")
        function = functions[depth]
        if rule.op not in table.GRAPHS:
            transcript.note_outside_code()
        examples = meta.examples(rule.op, arguments)
        for position, value in enumerate(arguments):
            if isinstance(value, complex | float | int):
                examples[position] = value
        args, kwargs = split_arguments(rule.op, examples)
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        self._decomposing.append(rule.op)
        try:
            results = self.run(function, *args, **kwargs)
        except (table.BadCall, Unsupported, NeedsValues, LoweringFailed):
            raise
        except Exception as error:
            raise Unsupported(f"its decomposition raised {error!r}") from error
        finally:
            self._decomposing.pop()
        if any(entry.alias_info for entry in rule.op._schema.returns):
            return results
        likes = iter(leaves(inferred) if inferred is not meta.UNKNOWN else ())

        def own(result: Any) -> Any:
            like = result if rule.op in table.GRAPHS else next(likes, None)
            if not isinstance(result, torch.Tensor):
                return result
            agrees = isinstance(like, torch.Tensor) and like.shape == result.shape
            return self._create(self.read(result), like if agrees else None)

        return map_leaves(own, results)


class ResizeNeeded(Exception):
    """An `out=` argument does not have its result's shape."""

    def __init__(self, results: Sequence[torch.Tensor]) -> None:
        super().__init__("an out= argument must be resized")
        self.results = results


def is_view(op: OpOverload) -> bool:
    return op.is_view or op.overloadpacket in _UNDECLARED_VIEWS


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def stepwise_rule(rule: Rule, arguments: Sequence[Any]) -> table.Stepwise | None:
    entry = table.STEPWISE.get(rule.op)
    if entry is None:
        return None
    args, kwargs = split_arguments(rule.op, arguments)
    return entry if entry.applies(*args, **kwargs) else None


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's own implementation of `op` by other ops, for every device."""
    for name in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        if table.has_kernel(op, name) and not table.has_kernel(op, "CPU"):
            key = getattr(torch._C.DispatchKey, name)
            return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def _note_call(op: OpOverload, arguments: Sequence[Any], inferred: Any) -> None:
    transcript.note(op.name(), arguments)
    if op not in table.GRAPHS and meta.may_read_default_dtype(op, arguments, inferred):
        transcript.note_default_dtype()


def _as_list(value: Any, count: int) -> list[Any]:
    return [] if count == 0 else [value] if count == 1 else list(value)


def _finished(array: Array, tensor: torch.Tensor) -> Array:
    if array.shape != tuple(tensor.shape):
        raise TypeError(f"the lowering gave shape {array.shape} for {tuple(tensor.shape)}")
    return rounded(cast(array, jax_dtype(tensor.dtype)))


def _same_view(base: torch.Tensor, tensor: torch.Tensor) -> bool:
    is_plain = not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg())
    return is_plain and Geometry.of(base) == Geometry.of(tensor)


def _locate(stored: _Stored, tensor: torch.Tensor) -> tuple[views.Located, Array]:
    base = Geometry.of(stored.base)
    buffer_type = base.buffer_type
    if base.is_dense:
        buffer = views.in_memory_order(base, stored.array)
    else:
        buffer_type = BufferType(base.dtype, (base.span,))
        whole = views.locate(buffer_type, base, 0)
        buffer = views.write(whole.access, None, whole.starts, stored.array)
    flags = {"is_conj": tensor.is_conj(), "is_neg": tensor.is_neg()}
    offset = int(tensor.storage_offset())
    return views.locate(buffer_type, Geometry.of(tensor), offset, **flags), buffer
