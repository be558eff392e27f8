"""python -m sweeps.cuda_ops: list the ops that have a CUDA kernel, and do not run on the device."""

import collections
import importlib.resources
import textwrap

import torch
import yaml

from sweeps import report
from torchtpu.device import startup
from torchtpu.graph import interpreter
from torchtpu.graph.rules import rule_for
from torchtpu.ops.kit import table

HEADING = "Every op with a CUDA kernel"
_INTRODUCTION = """\
`python -m sweeps.cuda_ops` writes this section from PyTorch's own list of kernels, and a test keeps
it current. In torch {version}, {total:,} overloads of ATen ops have a CUDA kernel. Of those,
{covered:,} have a rule for the device, and the rest follow. It runs nothing, so an op that falls
back only for some arguments counts as having a rule.

These run on the host, with a warning. Those that make sparse or quantized tensors raise instead.

{on_host}

These have no CPU kernel either, and raise. Most belong to one of NVIDIA's or AMD's libraries, and
PyTorch's public functions do not call them on `tpu`.

{refused}
"""


def with_a_cuda_kernel():
    path = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {e["func"].split("(")[0]: e for e in yaml.load(path.read_text(), yaml.CSafeLoader)}
    for name, entry in entries.items():
        kernels = entries.get(entry.get("structured_delegate"), entry)
        keys = [key for listed in kernels.get("dispatch", ()) for key in listed.split(", ")]
        if "CUDA" in keys or "ufunc_inner_loop" in kernels:
            packet, _, overload = name.partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def place_of(op):
    rule = rule_for(op)
    is_in_the_core = table.has_kernel(op, "PrivateUse1") and op.name() not in startup.claimed_ops()
    is_metadata = interpreter.is_view(op) or torch.Tag.inplace_view in op.tags
    has_rule = rule.lowering or rule.op in table.STEPWISE or rule.decomposition
    if has_rule or is_in_the_core or is_metadata or interpreter.composite_kernel(op):
        return "device"
    return "host" if table.has_kernel(op, "CPU") else "refused"


def section():
    torch.tpu.init()
    places = collections.defaultdict(list)
    for op in (ops := [*with_a_cuda_kernel()]):
        places[place_of(op)].append(op)

    def listed(ops):
        names = {op.__name__.removesuffix(".default") for op in ops}
        names -= {name for name in names if "." in name and name.partition(".")[0] in names}
        return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)

    return _INTRODUCTION.format(
        version=torch.__version__.partition("+")[0],
        total=len(ops),
        covered=len(places["device"]),
        on_host=listed(places["host"]),
        refused=listed(places["refused"]),
    )


if __name__ == "__main__":
    report.replace_section(HEADING, section())
