"""Turns a JAX function into an XLA executable for this process's device."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np

from torchtpu.runtime import client, jax_internals, user_options
from torchtpu.runtime.platform import emulated_chip, is_plain_cpu
from torchtpu.runtime.standin import cpu_rules, emulation
from torchtpu.runtime.statistics import totals

# Otherwise XLA drops a rounding to bfloat16 that the program asked for.
_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
# Its autotuner would wait for every rank, although one compiles and the others may load.
_GPU_OPTIONS = {"xla_gpu_shard_autotuning": False}
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# On so few elements a launch costs more than the work, so optimizing it would gain nothing.
_FEW_ELEMENTS, _QUICK_CPU_OPTIONS = 2**9, {"xla_backend_optimization_level": 0}
_READ_A_PART = (jax.lax.dynamic_slice_p, jax.lax.gather_p, jax.lax.slice_p)
# The CPU's older emitters, which later jaxlibs lack, start faster. The newer ones compile identical
# kernels only once.
_SMALL_CPU_PROGRAM_OPTIONS = {"xla_cpu_use_fusion_emitters": False}
_SMALL_PROGRAM_EQUATIONS = 40
# In a whole step, the default order and copies keep a tenth more memory, and are no faster.
_HUGE_PROGRAM_EQUATIONS = 2000
_HUGE_CPU_PROGRAM_OPTIONS = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
# The default library gives a small product one thread, but is better at large or bfloat16 ones.
_BLOCKED_CPU_PROGRAM_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
# On these LLVM's level 3 takes up to ten times as long, and the result is no faster.
_SMALL_LLVM_OPTIONS = {
    "xla_backend_optimization_level": 2,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# In jaxlib 0.10, this pass can give a bfloat16 product a form that the CPU cannot run.
_PASS_THAT_BREAKS_BFLOAT16 = "reshape-mover"
# This one stores a reduction's whole operand, so a sum of bytes takes eight times their memory.
# It also sums in pairs, which 64-bit numbers can do without.
_PASS_THAT_STORES_OPERANDS, _LARGE_OPERAND = "tree_reduction_rewriter", 2**22
_LOOPS = (jax.lax.scan_p, jax.lax.while_p)


class Lowered(NamedTuple):
    program: jax.stages.Lowered
    options: dict[str, Any]
    jaxpr: Any


def lower(
    function: Callable[..., Any],
    arguments: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int],
    device: Any,
) -> Lowered:
    placement: dict[str, Any] = dict.fromkeys(
        ("in_shardings", "out_shardings"), jax.sharding.make_single_device_sharding(device)
    )
    with client.pinned_settings(), jax.default_device(device):
        jitted = jax.jit(function, donate_argnums=donated, keep_unused=True, **placement)
        traced = jitted.trace(*arguments)
        is_cpu, equations = device.platform == "cpu", traced.jaxpr.eqns
        # A primitive takes the first rule that it has.
        rules = emulation.RULES if emulated_chip() and device.platform != "tpu" else ()
        rules += cpu_rules.rules_for(equations) if is_cpu else ()
        lowered = jax_internals.lower_with_rules(traced, rules or None)
    own = _cpu_options(equations) if is_cpu else {} if device.platform == "tpu" else _GPU_OPTIONS
    return Lowered(lowered, _OPTIONS | own, traced.jaxpr)


def _cpu_options(equations: Sequence[Any]) -> dict[str, Any]:
    types = (operand.aval for equation in equations for operand in equation.invars)
    has_bfloat16 = any(getattr(x, "dtype", "") is np.dtype(jax.dtypes.bfloat16) for x in types)
    disabled = [_PASS_THAT_BREAKS_BFLOAT16] if has_bfloat16 else []
    if any(map(_is_large_wide_reduction, equations)):
        disabled.append(_PASS_THAT_STORES_OPERANDS)
    needed = {"xla_disable_hlo_passes": ",".join(disabled)} if disabled else {}
    return needed | (_cpu_tuning(equations, has_bfloat16) if is_plain_cpu() else {})


def _cpu_tuning(equations: Sequence[Any], has_bfloat16: bool) -> dict[str, Any]:
    options: dict[str, Any] = dict(_CPU_OPTIONS)
    has_attention = _loops_over_exponentials(equations)
    is_small = len(equations) <= _SMALL_PROGRAM_EQUATIONS and not has_attention
    if is_small and jax_internals.IS_JAX_0_10:
        options |= _SMALL_CPU_PROGRAM_OPTIONS | _SMALL_LLVM_OPTIONS
    if len(equations) >= _HUGE_PROGRAM_EQUATIONS and jax_internals.IS_JAX_0_10:
        options |= _HUGE_CPU_PROGRAM_OPTIONS
    is_blocked = has_attention and not (has_bfloat16 or cpu_rules.has_product(equations))
    if is_blocked and jax_internals.IS_JAX_0_10:
        options |= _BLOCKED_CPU_PROGRAM_OPTIONS
    return options


def _loops_over_exponentials(equations: Sequence[Any], is_in_loop: bool = False) -> bool:
    """As attention does, which takes half as long again with the older emitters."""
    return any(
        (is_in_loop and equation.primitive is jax.lax.exp_p)
        or any(
            _loops_over_exponentials(body.eqns, is_in_loop or equation.primitive in _LOOPS)
            for body in jax.extend.core.jaxprs_in_params(equation.params)
        )
        for equation in equations
    )


def _is_large_wide_reduction(equation: Any) -> bool:
    if equation.primitive not in (jax.lax.reduce_sum_p, jax.lax.reduce_prod_p):
        return False
    operand = equation.invars[0].aval
    return operand.dtype in (np.int64, np.uint64, np.float64) and operand.size >= _LARGE_OPERAND


def _is_tiny(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        read = () if equation.primitive in _READ_A_PART else equation.invars
        sizes = (getattr(each.aval, "size", 0) for each in (*read, *equation.outvars))
        is_large = equation.primitive.name != "jit" and max(sizes, default=0) > _FEW_ELEMENTS
        inner = jax.extend.core.jaxprs_in_params(equation.params)
        if is_large or equation.primitive in _LOOPS or not all(map(_is_tiny, inner)):
            return False
    return True


def compile_function(
    function: Callable[..., Any],
    arguments: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int],
    is_one_op: bool = False,
    given: user_options.Options = (),
) -> Any:
    """The effort follows from the program alone, since an optimizer may round differently."""
    start = time.perf_counter()
    try:
        lowered, options, jaxpr = lower(function, arguments, donated, client.device())
        if is_plain_cpu() and is_one_op and not given and _is_tiny(jaxpr):
            options |= _QUICK_CPU_OPTIONS
        return lowered.compile(options | dict(given)).runtime_executable()
    finally:
        totals.compile_seconds += time.perf_counter() - start
