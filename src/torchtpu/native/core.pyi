"""The functions of the C++ core, which `csrc/module.cpp` defines."""

import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from torchtpu.native import protocol

class Core(Protocol):
    # Starting
    def is_too_late(self) -> bool:
        """Whether autograd has started its threads, after which it cannot add a device."""
    def register_backend(self, hooks: protocol.EarlyHooks, /) -> None: ...
    def set_hooks(self, hooks: protocol.Hooks, /) -> None: ...
    def claim(self, namespace: str, ops: Sequence[str], /) -> None:
        """Makes the recorder the kernel of these ops."""
    def ensure_started(self) -> None: ...
    def is_started(self) -> bool: ...
    def is_in_bad_fork(self) -> bool: ...

    # Devices
    def device_count(self) -> int: ...
    def raise_device_count(self, count: int, /) -> None: ...
    def device_index(self) -> int: ...
    def check_device(self, device: torch.device, /) -> None: ...
    def select_device(self, device: torch.device, /) -> None: ...
    def default_generator(self) -> torch.Generator: ...
    def elapsed_time(self, start: torch.Event, end: torch.Event, /) -> float: ...

    # Settings
    def set_mode(self, mode: protocol.Mode, check_finite: bool, /) -> None: ...
    def set_precision(self, new: protocol.Precision | None, /) -> None:
        """None follows PyTorch's setting."""
    def set_computes_known(self, does: bool, /) -> None:
        """Whether the host works out small integer ops whose inputs it knows."""
    def exchange_drops_padding(self, does: bool, /) -> bool:
        """Whether this thread's results have their exact shapes."""
    def set_compiler_options(self, digest: int, /) -> None:
        """Executables are chosen anew for each digest."""
    def set_memory_size(self, total: int, limit: int, /) -> None: ...
    def set_most_bytes_ahead(self, nbytes: int, /) -> None: ...
    def set_has_tpu_limits(self, has_them: bool, /) -> None: ...

    # Launching
    def flush(self) -> None:
        """Launches all that has been recorded, and waits only for compiles."""
    def launch_due(self) -> None: ...
    def synchronize(self) -> None: ...
    def drain(self) -> None:
        """Waits for the device, but keeps its errors for later."""
    def finish_copies_to(self, tensor: torch.Tensor, /) -> None:
        """Waits for the non-blocking copies to a CPU tensor's storage."""
    def exchange_in_graph(self, is_inside: bool, /) -> bool:
        """This thread's ops become one program, for as long as it is inside."""
    def forget_executables(self) -> None: ...
    def counters(self) -> tuple[int, int, int, int]:
        """Of recorded ops, launches, waits for the device, and ops that the host worked out."""
    def reset_counters(self) -> None: ...

    # Optimizers
    def set_in_optimizer_step(self, is_inside: bool, /) -> None: ...
    def end_optimizer_step(self) -> None: ...
    def watch_optimizer_steps(self) -> None:
        """So that one which raises is seen to end."""

    # Late errors
    def undo_on_failure(self, undo: Callable[[int], None], /) -> None:
        """Has it called if one of this thread's checks so far turns out to have failed. It gets
        the check's position within the last node that checks, or -1 for an earlier node."""
    def await_checks_but(self, latest: int, /) -> None:
        """Raises if a check has failed, but does not wait for those of the latest few nodes."""
    def exchange_repeats_checks(self, does: bool, /) -> bool:
        """Whether this thread's ops check only what their forward pass has checked."""
    def sync_debug_mode(self) -> int: ...
    def set_sync_debug_mode(self, mode: int, /) -> None: ...
    def give_up(self, tensor: torch.Tensor, error: Exception, /) -> None: ...
    def raise_if_unreadable(self, storage: torch.UntypedStorage, /) -> None: ...

    # The end of the process
    def take_unreported(self) -> list[Exception]:
        """The first error of each thread that has not been told."""
    def fail_at_exit(self) -> None:
        """An exit status of 0 becomes 1."""
    def stop_other_threads(self) -> None:
        """Each stops for good before it next enters the core. Waits for those that are in it."""

    # Captures
    def register_graph(self) -> None: ...
    def begin_capture(
        self, seeks_padding: bool, escape: Callable[[str], None] | None = None, /
    ) -> None:
        """This thread's ops, and those of its backward passes, are kept and not run. In place of a
        refusal, `escape` is told what cannot be captured, and must end the capture."""
    def add_mirror(self, original: torch.Tensor, copy: torch.Tensor, /) -> None:
        """For the rest of the capture, a write to either is copied to the other."""
    def is_any_capturing(self) -> bool: ...
    def exchange_fuses(self, does: bool, /) -> bool:
        """Whether this thread's ops are fused, in Strict too."""
    def slots_of(self, frame: types.FrameType, first: int, count: int, /) -> list[Any]:
        """A frame's slots are its variables, then its stack. Empty ones are left out. To ask for
        one above the top of the stack would crash."""
    def function_of(self, frame: types.FrameType, /) -> types.FunctionType: ...
    def is_capturing(self) -> bool: ...
    def captured_so_far(self) -> tuple[int, int, bool, int]:
        """The counts of nodes and of scalar operands, whether a backward pass has run, and the
        count of checks."""
    def refuse_in_capture(self, what: str, remedy: str, /) -> None: ...
    def end_capture(
        self,
        given: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        leaves: Sequence[tuple[torch.Tensor, torch.Tensor | None]],
        /,
    ) -> protocol.Replay:
        """Each leaf comes with its earlier gradient. A replay sets gradients as the capture did."""
    def snapshot(
        self,
        items: list[tuple[Any, Any, Any]],
        absent: list[tuple[Any, Any]],
        attributes: list[tuple[Any, str, Any]],
        sized: list[Any],
        typed: list[Any],
        /,
    ) -> protocol.Snapshot:
        """Items are of dicts, lists or cells, and absent keys are of dicts. Then come dicts and
        lists that keep their lengths, and objects that keep their classes. The caller keeps all
        of these alive."""
    def ambient_settings(self) -> int:
        """A hash of this thread's settings that change what a step records, such as autocast."""

    # Profiles
    def watch_origins(self, watches: bool, /) -> None:
        """Calls nest."""
    def exchange_keeps_launches(self, keeps: bool, /) -> list[protocol.Launch]:
        """Gives those that were kept since the last call."""

    # JAX's arrays. Nothing else may hold either buffer.
    def export_buffer(self, tensor: torch.Tensor, /) -> Any: ...
    def import_buffer(self, tensor: torch.Tensor, buffer: protocol.Buffer, /) -> None: ...

    # Collectives
    def make_backend(self, group: protocol.Group, /) -> object: ...
    def note_job(self) -> None:
        """From now on all ranks must cut optimizer steps, and raise errors, at the same points."""
    def set_spmd(self, is_inside: bool, /) -> None:
        """Launches everything. While inside, all threads' ops become one program."""
    def is_spmd(self) -> bool: ...
    def launch_collective(
        self,
        source: torch.Tensor,
        result: torch.Tensor,
        collective: protocol.Collective,
        is_reduction: bool,
        /,
    ) -> None: ...

    # Padding
    def set_padding(self, most: protocol.Padding, /) -> None: ...
    def set_lengths(self, bounds: dict[int, int], /) -> None:
        """For `Operation.LENGTH`. The host works out no call with a size whose bound is above 0."""
    def bound_in_forward(self, size: int, /) -> tuple[int, bool]:
        """What a forward pass has last padded this size to, or 0, and if it had it exact too."""
    def find_repeats(self, ops: Sequence[tuple[int, bool]], /) -> list[int]:
        """From each op's digest and whether it is pointwise: how many come before each cut."""
    def chain(
        self,
        links: list[protocol.Link],
        constants: list[protocol.Buffer],
        results: Sequence[int],
        /,
    ) -> protocol.Chain:
        """Its registers hold the arguments, the constants, and then each link's results."""
    def iteration(self) -> int:
        """Rises at each host read, backward pass and optimizer step."""
    def forget_plans(self, sizes: Sequence[int] | None, /) -> None:
        """Those that left one of these sizes exact, or for None, all that could start padding."""
    def buffer_type(self, tensor: torch.Tensor, /) -> protocol.BufferType: ...
    def is_upload(self, tensor: torch.Tensor, /) -> bool:
        """Whether it came from the host, and is small enough to be padded there."""
    def pad_on_host(
        self, tensor: torch.Tensor, bounds: Sequence[int], stays_known: bool, /
    ) -> bool:
        """Gives a small upload these bounds with no program. Returns whether it did."""
