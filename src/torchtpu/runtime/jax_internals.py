"""Every use of a private JAX API.

The public calls cost several times a small launch, and run Python bytecode, where Ctrl-C
could fall between donating a buffer and receiving its replacement.
"""

import atexit
import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src import compiler, config, core, distributed, xla_bridge
from jax._src.interpreters import mlir, partial_eval
from jax._src.lib import _jax, _profiler, lapack, xla_client
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

# No thread has this id.
_COLLECTIVE_STREAM = -7
_NEVER = 365 * 24 * 3600
IS_JAX_0_10 = jax.__version_info__ < (0, 11)
_UNCHECKED = {"_skip_checks": True} if IS_JAX_0_10 else {}


def uploader(host: np.ndarray, device: Any) -> Callable[[], jax.Array]:
    """A call, wholly in C++, that copies the present contents of `host` to the device."""
    return functools.partial(
        xla_client.batched_device_put,
        jax.core.ShapedArray(host.shape, host.dtype),
        _sharding(device),
        [host],
        [device],
        True,  # Committed to the device.
        True,  # Copied, even where the device could alias the host's memory.
        xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        True,  # 64-bit types stay 64-bit.
    )


def result_handler(shape: Sequence[int], dtype: np.dtype, device: Any) -> Any:
    """What turns one of an executable's raw results into a `jax.Array`."""
    aval = jax.core.ShapedArray(tuple(shape), dtype)
    return _jax.array_result_handler(aval, _sharding(device), True, **_UNCHECKED)


def constants_embedded() -> AbstractContextManager[None]:
    """Otherwise JAX turns large constants into arguments, which only its own launches pass."""
    return config.embedded_constants_max_bytes(sys.maxsize)


def little_effort() -> AbstractContextManager[None]:
    return config.optimization_level("O1")


def skip_fork_warning() -> None:
    """As it starts its clients, JAX would arrange to warn at every later fork."""
    xla_bridge._at_fork_handler_installed = True


def tpu_info_by_default(kind: str, cores: int) -> AbstractContextManager[Any]:
    """For Pallas code that asks about the chip where neither a mesh nor the device names one."""
    from jax._src.pallas.mosaic import tpu_info  # A slow import.

    version: Any = tpu_info.chip_version_from_device_kind(kind)
    describe = functools.partial(tpu_info.get_tpu_info_for_chip, version, cores)
    return mock.patch.dict(tpu_info.registry, {jax.local_devices()[0].device_kind: describe})


def tpu_core(kind: str) -> Any:
    """JAX's facts about one core of a kind of device, or None if it knows none."""
    from jax._src.pallas.mosaic import tpu_info

    version = tpu_info.chip_version_from_device_kind(kind)
    return version and tpu_info.get_tpu_info_for_chip(version, 1)


def serialize(executable: Any) -> bytes:
    return bytes(executable.client.serialize_executable(executable))


def deserialize(data: bytes, devices: Sequence[Any]) -> Any:
    if b"lapack_" in data:  # JAX finds LAPACK only while lowering, which a loaded program skips.
        lapack._lapack.initialize()
    # Another rank may have compiled it, for its own device.
    return devices[0].client.deserialize_executable(data, *placed_on(devices))


def compile_on(module: Any, options: Any, devices: Sequence[Any]) -> Any:
    """A module that has a partition for each of these."""
    return devices[0].client.compile_and_load(module, *placed_on(devices, options))


def placed_on(devices: Sequence[Any], options: Any = None) -> tuple[Any, Any]:
    settings = {"env_options_overrides": options, "backend": devices[0].client}
    placed = compiler.get_compile_options(1, len(devices), np.array(devices)[None], **settings)
    return xla_client.DeviceList((*devices,)), placed


def call_module(context: Any, module: Any, operands: Sequence[Any]) -> Any:
    """While lowering: the results of another module's main function."""
    within = context.module_context
    copy = ir.Module.parse(mlir.module_to_bytecode(module))
    main: Any = ir.SymbolTable(copy.operation)["main"]
    types = main.type.results
    name = mlir.merge_mlir_modules(within.module, "own", copy, dst_symtab=within.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results


def has_started(platform: str) -> bool:
    return platform in xla_bridge._backends


def jaxpr_of(constants: Any, inputs: Any, outputs: Any, equations: Any) -> Any:
    unnamed = core.DebugInfo("jit", "piece", None, None)
    return core.Jaxpr(constants, inputs, outputs, equations, debug_info=unnamed)


def serve_coordinator(address: str, size: int) -> None:
    """It waits for nobody at exit, and declares nobody dead."""
    options = {"heartbeat_timeout": _NEVER, "shutdown_timeout": 0}
    never_destroy(_jax.get_distributed_runtime_service(address, size, **options))


def connect_to_coordinator(address: str, rank: int) -> Any:
    """Unlike `jax.distributed.initialize`, this detects no cluster and takes no signal."""
    store = _jax.get_distributed_runtime_client(
        address, rank, heartbeat_timeout=_NEVER, shutdown_on_destruction=False
    )
    store.connect()
    never_destroy(store)
    return store


def gloo(coordinator: Any, address: str) -> Any:
    return _jax.make_gloo_tcp_collectives(coordinator, hostname=address)


def cpu_in_job(coordinator: Any, rank: int, size: int, collectives: Any) -> Any:
    """The device of a client of our own. JAX's would listen at the host's public address."""
    own: Any = xla_client.make_cpu_client(True, coordinator, rank, size, collectives, 1)
    return own.local_devices()[0]


def gpu_in_job(coordinator: Any, rank: int, size: int, local_rank: int) -> Any:
    jax.config.update("jax_cuda_visible_devices", str(local_rank))
    jax.config.update("jax_cpu_collectives_implementation", None)  # Or Gloo would open a port.
    state = distributed.global_state
    state.client, state.process_id, state.num_processes = coordinator, rank, size
    atexit.register(setattr, state, "client", None)  # Or JAX would wait for the coordinator.
    return jax.local_devices(backend="cuda")[0]


def in_order() -> Any:
    """XLA orders launches only within a stream, and by default each thread has its own."""
    return xla_client.execution_stream_id(_COLLECTIVE_STREAM)


def launch_in_order(executable: Any, arguments: list[jax.Array]) -> list[jax.Array]:
    with in_order():
        results = executable.execute_sharded(arguments)
    return [shards[0] for shards in results.disassemble_into_single_device_arrays()]


def start_tracing(options: jax.profiler.ProfileOptions) -> Any:
    """Unlike `jax.profiler.start_trace`, its `stop()` gives the bytes and writes no file."""
    return _profiler.ProfilerSession(options)


def never_destroy(item: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def cpu_fingerprint() -> str:
    """Covers the instruction set."""
    return str(xla_client.get_topology_for_devices(jax.local_devices(backend="cpu")).fingerprint())


def without_dead_code(jaxpr: Any) -> tuple[Any, list[bool]]:
    """The pruned open jaxpr, and which of the inputs it still takes."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def with_live_equations(closed: Any) -> Any:
    """A closed jaxpr that still takes all its inputs."""
    jaxpr = closed.jaxpr
    pruned, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return closed.replace(jaxpr=pruned)


def origin(x: Any) -> tuple[str | None, Sequence[Any]]:
    """The primitive that made an array in this trace, if one did, and its operands."""
    equation = x.parent if isinstance(x, partial_eval.DynamicJaxprTracer) else None
    return (equation.primitive.name, equation.in_tracers) if equation else (None, ())


def is_constant(x: Any) -> bool:
    return not isinstance(x, partial_eval.DynamicJaxprTracer) or x.get_const() is not None


def lower_with_rules(traced: Any, rules: Any) -> jax.stages.Lowered:
    """Pairs of a primitive and its rule take the place of JAX's own, in this program alone."""
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))


def own_lowering(primitive: Any, platform: str) -> Any:
    own = mlir._platform_specific_lowerings[platform].get(primitive)
    return (own or mlir._lowerings[primitive]).rule


class SplashMask(NamedTuple):
    """The splash kernel's public calls take a mask that is fixed, or one entry for each score."""

    # [1, blocks of queries, blocks of keys]: whether each is computed, and what to fetch there.
    is_visited: jax.Array
    next_keys: jax.Array
    next_queries: jax.Array
    # `allows` gets a query's number from `by_query`, and a key's position.
    by_query: Any
    allows: Callable[[jax.Array, jax.Array], jax.Array]
    is_used: jax.Array | None
    block: tuple[int, int]
    cap: float | None


def _splash_parts(mask: SplashMask) -> tuple[Any, Any, Any, dict[str, Any]]:
    # A slow import.
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernel

    segments = None
    if mask.is_used is not None:
        segments = kernel.SegmentIds(jax.numpy.ones_like(mask.by_query), mask.is_used)
    table = kernel.mask_info_lib.MaskInfo(
        mask.next_keys, None, mask.is_visited, None, mask.by_query
    )
    options = {"mask_function": mask.allows, "attn_logits_soft_cap": mask.cap, "is_mqa": False}
    options |= {"mask_value": kernel.DEFAULT_MASK_VALUE, "interpret": False}
    return kernel, table, segments, options


def splash_forward(mask: SplashMask, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From queries, keys and values, the output and the logarithm of each query's total."""
    kernel, table, segments, options = _splash_parts(mask)
    options |= {"block_sizes": kernel.BlockSizes(*mask.block), "residual_checkpoint_name": None}
    output, (log_total,) = kernel._splash_attention_forward(
        table, *arrays, segments, None, save_residuals=True, **options
    )
    return output, log_total


def splash_backward(mask: SplashMask, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """After the forward pass's arrays come the logarithms, the gradient, and the offsets."""
    kernel, table, segments, options = _splash_parts(mask)
    options |= dict.fromkeys(("q_layout", "k_layout", "v_layout"), kernel.QKVLayout.HEAD_DIM_MINOR)
    options |= {"bq": mask.block[0], "bkv": mask.block[1]}
    given = *arrays[:3], segments, None, *arrays[3:]
    grad_query = kernel._splash_attention_bwd_dq(*given, mask_info=table, **options)
    options |= {"bkv_compute": mask.block[1], "use_fused_bwd_kernel": False}
    by_keys = table._replace(data_next=mask.next_queries)
    return grad_query, *kernel._splash_attention_bwd_dkv(*given, mask_info=by_keys, **options)[1:]


@functools.cache
def _sharding(device: Any) -> jax.sharding.Sharding:
    return jax.sharding.make_single_device_sharding(device)
