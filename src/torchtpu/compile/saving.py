"""A compiled ATen graph in the form that PyTorch's caches and `aot_compile` keep."""

import contextlib
import copyreg
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.functional_utils import ViewMetaSequence
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from torchtpu import device
from torchtpu.cache import disk
from torchtpu.compile import collectives, control_flow, scopes
from torchtpu.compile.nodes import nodes_in
from torchtpu.compile.partition import partition
from torchtpu.native import core
from torchtpu.runtime.digest import digest


class CompiledGraph(OutputCode):
    def __init__(
        self, graph: fx.GraphModule, _: object = None, repeats_checks: bool = False
    ) -> None:
        """PyTorch's formulas for gradients use only indices that the forward pass has checked."""
        super().__init__()
        self._boxed_call, self._repeats_checks = True, repeats_checks
        if (context := torch._guards.TracingContext.try_get()) and context.fw_metadata:
            # No saved tensor is overwritten, so PyTorch need not refuse `retain_graph`.
            context.fw_metadata.bw_donated_idxs = []
        self._version = disk.installation()["torchtpu"]
        self._saved: bytes | str = "it was not asked for"
        if config.enable_autograd_cache:
            try:
                self._saved = _to_bytes(graph)
            except Exception as error:
                self._saved = str(error)
        self._forward: Callable[..., Any] | None = _compile(graph)

    def __call__(self, inputs: Any) -> Any:
        assert self._forward
        arguments = inputs.copy()
        inputs.clear()  # AOTAutograd hands over its references, so that they can be freed.
        if not self._repeats_checks:
            return self._forward(*arguments)
        did = core().exchange_repeats_checks(True)
        try:
            return self._forward(*arguments)
        finally:
            core().exchange_repeats_checks(did)

    def prepare_for_serialization(self) -> None:
        if isinstance(self._saved, str):
            raise BypassAOTAutogradCache(f"This tpu graph cannot be saved, since {self._saved}.")
        self._forward = None

    def post_compile(self, *_: Any) -> None:
        device.init()
        if self._version != disk.installation()["torchtpu"]:
            raise RuntimeError("Another version of torchtpu compiled this graph. Compile it again.")
        if self._forward is None:
            assert isinstance(self._saved, bytes)
            # Loading replaces the mode's symbols, so it must not be the one that Dynamo is using.
            with unset_fake_temporarily():
                graph: Any = GraphPickler.loads(self._saved, FakeTensorMode(shape_env=ShapeEnv()))
            self._forward = _compile(graph)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def _compile(graph: fx.GraphModule) -> Callable[..., Any]:
    collectives.inline(graph)
    return partition(graph).forward


def foreign_op_in(module: fx.GraphModule) -> Any:
    """One whose code is not PyTorch's own, and so may change with no sign of that in the graph."""
    targets = {node.target: None for node in nodes_in(module)}
    ops = (each for each in targets if isinstance(each, OpOverload | OpOverloadPacket))
    return next((op for op in ops if not str(op).startswith(("aten.", "prims."))), None)


def _to_bytes(module: fx.GraphModule) -> bytes:
    known = *control_flow.TRACED, *control_flow.WITH_RANDOM_STATE, control_flow.NESTED
    targets = {node.target for node in nodes_in(module)}
    unknown = (op for op in targets if isinstance(op, HigherOrderOperator) and op not in known)
    if op := foreign_op_in(module) or next(unknown, None):
        raise ValueError(f"it calls {op}, which is not one of PyTorch's own ops")
    values: dict[str, Any] = {}

    def shared(value: Any) -> Any:
        """Equal layers have equal tensors, and each takes a millisecond to save."""
        if isinstance(value, list | tuple):
            return type(value)(map(shared, value))
        if not isinstance(value, FakeTensor):
            return value
        flags = value.is_conj(), value.is_neg(), value.layout, value.device, value.dtype
        return values.setdefault(
            str((value.shape, value.stride(), value.storage_offset(), flags)), value
        )

    metas = {node: node.meta for node in nodes_in(module)}
    try:
        for node, meta in metas.items():
            kept = {"val": shared(meta["val"])} if "val" in meta else {}
            node.meta = kept | {scopes.KEY: scopes.of(node)}
        with unset_fake_temporarily():
            return GraphPickler.dumps(module, Options(ops_filter=None))
    finally:
        for node, meta in metas.items():
            node.meta = meta


def _reduce_views(views: ViewMetaSequence) -> Any:
    """PyTorch pickles these two from freed memory. Given no sequence, it uses `as_strided`."""
    unsafe = "_unsafe_view_ViewMeta", "resize__ViewMeta"
    if any(type(view).__name__ in unsafe for view in views.sequence):
        return type(None), ()
    return views.__reduce__()


copyreg.pickle(ViewMetaSequence, _reduce_views)


@contextlib.contextmanager
def cached(graph: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[None]:
    """Has AOTAutograd use its cache, where the key covers all that goes into its graphs."""
    device.init()
    values = tree_leaves([inputs, [node.meta.get("example_value") for node in nodes_in(graph)]])
    plain = torch.Tensor, torch.nn.Parameter, FakeTensor
    has_subclass = any(torch.is_tensor(x) and type(x) not in plain for x in values)
    is_closed = not (has_subclass or foreign_op_in(graph))
    is_asked_for = config.force_autograd_cache or torch._dynamo.config.caching_precompile
    if not (config.enable_autograd_cache and (is_closed or is_asked_for)):
        with config.patch(enable_autograd_cache=False):
            yield
        return
    ours = disk.installation(), core().ambient_settings(), [*map(scopes.of, nodes_in(graph))]
    own_tag = digest(ours) if is_closed else secrets.token_hex()
    tag = f"{torch.compiler.config.cache_key_tag} {own_tag}"
    # An entry is made of both passes.
    with (
        config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
    ):
        yield
