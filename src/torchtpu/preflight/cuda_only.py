"""Finds CUDA-only calls and libraries in source code, whether or not they run."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from torchtpu.preflight.report import Finding

_ATTENTION = "Use torch.nn.functional.scaled_dot_product_attention."
_KERNELS = "Use PyTorch's own ops under torch.compile, or write the kernel in Pallas."
_LIBRARIES = {
    "flash_attn": _ATTENTION,
    "xformers": _ATTENTION,
    "sageattention": _ATTENTION,
    "apex": 'Use torch.autocast("tpu"), and an optimizer from torch.optim.',
    "transformer_engine": 'Use torch.nn modules under torch.autocast("tpu").',
    "deepspeed": "Use torch.distributed.fsdp.fully_shard.",
    "triton": _KERNELS,
    "liger_kernel": _KERNELS,
    "cupy": _KERNELS,
    "pycuda": _KERNELS,
    "torch_xla": 'Use the "tpu" device, which needs no mark_step.',
}
# The first pattern that matches the whole of a name gives its remedy.
_NAMES = {
    r"torch\.cuda\.amp(\..*)?": (
        "It does nothing here, so the model would train in float32. Use torch.tpu.amp."
    ),
    r"torch\.cuda\.make_graphed_callables": "Use torch.tpu.capture or torch.compile.",
    r"torch\.cuda(\..*)?": "Use the same name in torch.tpu, or torch.accelerator.",
    r"torch\.backends\.(cuda|cudnn)\..*": (
        "It has no effect on tpu. For speed, use torch.set_float32_matmul_precision."
    ),
    r".*\.cuda": 'Use .to("tpu").',
    **{rf"{library}(\..*)?": remedy for library, remedy in _LIBRARIES.items()},
}
_STRINGS = {
    r"cuda(:\d*)?": 'Use the device "tpu".',
    r"(.*:)?nccl(,.*)?": 'Use the backend "tpu_dist".',
    r"flash_attention_\d": 'Use attn_implementation="sdpa".',
    r"inductor": 'Use the backend "tpu", which is the default.',
}


def findings_in(file: str) -> Iterator[Finding]:
    """At most one for each line."""
    found: dict[int, Finding] = {}
    for line, text, patterns in _uses(ast.parse(Path(file).read_bytes(), file)):
        if remedy := next((r for p, r in patterns.items() if re.fullmatch(p, text)), None):
            message = f"{repr(text) if patterns is _STRINGS else text} does not apply to a TPU"
            found.setdefault(line, Finding("cuda_only", file, line, message, remedy))
    return (found[line] for line in sorted(found))


def _uses(tree: ast.AST) -> Iterator[tuple[int, str, dict[str, str]]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, _NAMES) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((node.lineno, f"{node.module}.{a.name}", _NAMES) for a in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch."):
            yield node.lineno, ast.unparse(node), _NAMES
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "cuda":
            yield node.lineno, "Tensor.cuda", _NAMES
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.lineno, node.value, _STRINGS
