"""The names of Google's torch-tpu that have no meaning here. Each says what to use instead."""

from collections.abc import Callable
from typing import Any, NoReturn

_BY_REMEDY = {
    "Use torch.nn.Embedding or EmbeddingBag, with an optimizer from torch.optim.": [
        "ops.sparse_dense_matmul",
        "ops.sparse_dense_matmul_activation_unstack",
        "ops.sparse_dense_matmul_grad_with_adagrad",
        "ops.sparse_dense_matmul_grad_with_adam",
        "ops.sparse_dense_matmul_grad_with_sgd",
        "ops.sparse_dense_matmul_gradient_stack",
        "ops.sparse_gather",
        "ops.sparse_gather_backward",
    ],
    "Write it as a Pallas kernel, with torchtpu.pallas.custom_jax_kernel.": [
        "ops.sparse_iota",
        "ops.sparse_map_row",
    ],
    "Use the jagged tensor as it is: lengths that vary are padded for you.": [
        "ops.align_jagged_to_multiple",
        "ops.strip_jagged_padding",
    ],
    "Use all_gather_tensor in torch.distributed._functional_collectives.": ["ops.all_gather_dim"],
    "Use reduce_scatter_tensor in torch.distributed._functional_collectives.": [
        "ops.reduce_scatter_dim"
    ],
    "Use torch.distributed.all_to_all_single, with split sizes.": ["ops.ragged_all_to_all"],
    "Use torch.distributed.send and recv.": ["ops.send", "ops.recv"],
    "Write the step with torch.optim, and pass it to torch.tpu.capture to get one program.": [
        "optimizers.SingleTraceTrainer",
        "optimizers.Optimizer",
        "optimizers.AdamW",
        "optimizers.Muon",
        "optimizers.Sgd",
    ],
    "Remove it: XLA chooses the layouts. torchtpu.estimate shows what their tiles cost.": [
        "LayoutContext",
        "TpuLayout",
        "get_device_layout_if_materialized",
    ],
    "Remove it: XLA divides transfers by itself.": [
        "window_num_stripes",
        "window_stripe_chunk_mb",
        "distributed.window_num_stripes",
        "distributed.window_stripe_chunk_mb",
    ],
    "A kernel runs on this process's one chip, so remove it.": ["pallas.get_pallas_mesh"],
    "Run `torchtpu check` on the script, which lowers its kernels for a chip.": ["pallas.verifier"],
}
REMEDIES = {f"torch.tpu.{name}": remedy for remedy, names in _BY_REMEDY.items() for name in names}


def refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} belongs to Google's torch-tpu, and torchtpu does not have it. {REMEDIES[name]}"
    )


class _Unavailable(type):
    """It can be imported, since an ImportError would lose the message."""

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse(cls.full_name)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(cls.full_name)


def lookup_in(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def lookup(name: str) -> Any:
        if (full_name := f"{module}.{name}") not in REMEDIES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if name.startswith("window_"):  # A number, which nothing would call.
            refuse(full_name)
        return _Unavailable(name, (), {"full_name": full_name})

    return lookup
