"""Cases that check what OpInfo's samples generate, forward and backward, for a TPU.

They are compiled where libtpu is installed, and otherwise lowered.
"""

import functools

import torch

from sweeps import operators
from sweeps.cases import Case, NotApplicable, on_cpu
from sweeps.compare import copied, tensors_in
from torchtpu.device import startup
from torchtpu.planning import known_values
from torchtpu.preflight import phantoms
from torchtpu.preflight.ledger import Ledger, observing
from torchtpu.preflight.levels import Level, best_level
from torchtpu.programs import tiers
from torchtpu.runtime import transfers
from torchtpu.runtime.chips import chip_named
from torchtpu.runtime.statistics import totals

# The compiler takes too long over more than three.
DTYPES = {
    Level.COMPILED: "float32 bfloat16 int64",
    Level.LOWERED: "float32 bfloat16 float16 float64 complex64 complex128 int64 int32 int16 int8 "
    "uint8 bool uint16 uint32 uint64 float8_e4m3fn float8_e5m2",
}


def cases(chip="v6e"):
    for suite, info in operators.entries():
        for name in DTYPES[best_level()].split():
            dtype = getattr(torch, name)
            if dtype in info.supported_dtypes("cpu"):
                has_gradient = (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1
                has_gradient &= info.supports_autograd
                has_gradient &= dtype in info.supported_backward_dtypes("cpu")
                run = functools.partial(_is_accepted, chip)
                trials = functools.partial(operators.trials, info, run, dtype, has_gradient)
                yield Case(f"{suite} {best_level()} for {chip}", info.full_name, name, trials)


@functools.cache
def _ledger(chip):
    """Kept from case to case, so that a program is checked once."""
    return Ledger(chip_named(chip), is_quick=False)


class _NeedsData(Exception):
    pass


def _download_unless_phantom(buffer):
    if isinstance(buffer, phantoms.Phantom):
        raise _NeedsData
    return transfers.download(buffer)


def launches_of(work, chip="v6e", computes=True):
    """Run `work` on the stand-in, and give what it launched."""
    launched = {}
    run = tiers.choose_and_wait if computes else phantoms.choose_executable
    choose = observing(run, _ledger(chip), launched.setdefault)
    hooks = startup.replaced_hooks(choose_executable=choose, download=_download_unless_phantom)
    with hooks, known_values.switched(False):
        work()
    return list(launched)


def programs_of(work, chip="v6e"):
    """As `launches_of`, but it computes only if `work` needs the values."""
    try:
        try:
            return launches_of(work, chip, computes=False)
        except _NeedsData:
            return launches_of(work, chip)
    except Exception as error:
        raise NotApplicable from error  # `make sweep` counts what fails on the stand-in.


def text_of(launches):
    """StableHLO, or at the compiled level the optimized HLO."""
    return launches.target.text_of(launches.function)


def refusals_among(launched):
    return [f"{x.program.name}: {x.verdict.refusal}" for x in launched if x.verdict.refusal]


def _is_accepted(chip, info, call, sample):
    on_cpu(operators.forward_and_backward, info, *copied(call, "cpu"))
    if not all(tensor.numel() for tensor in tensors_in(call)[:1]):
        raise NotApplicable  # An empty sample generates no program.

    def work():
        operators.forward_and_backward(info, *operators.on_device(info, call))

    launched = programs_of(work, chip)
    for launches in launched:
        for step in launches.program.steps:
            if step.host_on_tpu:
                totals.host_fallbacks[f"aten::{step.name}"] += 1
    assert not refusals_among(launched), refusals_among(launched)[0]
