"""All that crosses between the C++ core and Python. `core.pyi` has the calls into the core.

The core calls Python only through `EarlyHooks` and `Hooks`, and through the objects that they
return. It reads fields and enum members by name, so a new name here needs the same in `csrc/`.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch._ops import OpOverload

# A device array. The core only passes it on, and asks `is_ready`, `block_until_ready` and
# `is_deleted`.
Buffer = Any
Shape = tuple[int, ...]
# Python that runs an op, given the op and its arguments in the schema's order.
Kernel = Callable[[OpOverload, Sequence[Any]], Any]


class Mode(enum.Enum):
    DEBUG = enum.auto()
    STRICT = enum.auto()
    FUSED = enum.auto()


class Precision(enum.Enum):
    DEFAULT = enum.auto()
    HIGH = enum.auto()
    HIGHEST = enum.auto()


class Padding(enum.Enum):
    """Whether an op's results are exact, padded as its arguments are, or padded if they vary."""

    DROP = enum.auto()
    KEEP = enum.auto()
    SEEK = enum.auto()


class PlanKind(enum.Enum):
    RECORD = enum.auto()
    REDIRECT = enum.auto()
    SPLIT = enum.auto()
    RESIZE = enum.auto()
    PAD = enum.auto()


class Operation(enum.Enum):
    """The first six give a number. The rest are conditions."""

    CONSTANT = 0
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MODULO = enum.auto()
    EQUAL = enum.auto()
    UNEQUAL = enum.auto()
    LESS = enum.auto()
    AT_MOST = enum.auto()
    # `set_lengths` gave the first number the second as its bound.
    LENGTH = enum.auto()
    # `bound_in_forward` gives the second number for the first.
    FORWARD = enum.auto()


# Views


class BufferType(NamedTuple):
    """An array's dimensions are in memory order, without those of size 1."""

    dtype: torch.dtype
    shape: Shape
    # Empty unless the array is padded. Then each dimension's padded length, or 0 if it is exact.
    bounds: Shape = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Strided(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def sizes(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...


class ViewRequest(NamedTuple):
    """A tensor, and the buffer of its storage."""

    dtype: torch.dtype
    sizes: Shape
    strides: Shape
    offset: int
    is_conj: bool
    is_neg: bool
    buffer: BufferType
    # The storage has never been written.
    is_blank: bool


class Digested(Protocol):
    @property
    def digest(self) -> int: ...


class View(Protocol):
    """Views that differ only in `starts`, which are operands, share an `access` and so a plan."""

    @property
    def access(self) -> Digested: ...
    @property
    def starts(self) -> Shape: ...


# Plans. They number tensors: the call's device tensors first, then those that the op creates.


class PlanRequest(NamedTuple):
    op: OpOverload
    arguments: Sequence[Any]
    # For each device tensor, its `View`, and the first tensor with the same storage.
    views: Sequence[tuple[Any, int]]
    # Which of the flattened arguments are numbers that are passed at run time.
    operand_leaves: Sequence[int]
    # The integers among the others, by position. Enums count as integers.
    integers: Mapping[int, int]
    precision: Precision
    check_finite: bool
    padding: Padding


class Step(Digested, Protocol):
    """What the core reads of `graph.step.Step`."""

    @property
    def checks(self) -> Sequence[object]: ...
    @property
    def draws(self) -> int: ...
    @property
    def overwritten_inputs(self) -> Sequence[int]: ...
    @property
    def runs_alone(self) -> bool: ...
    @property
    def collectives(self) -> Sequence[object]: ...
    def guarding(self, guards: Sequence[tuple[int, int]], repeats_checks: bool, /) -> "Step": ...


class TensorNumber(NamedTuple):
    tensor: int


class Number(NamedTuple):
    """How the recorder packs a scalar operand, and the values it accepts."""

    packed_as: torch.dtype
    lowest: float = -math.inf
    highest: float = math.inf
    may_be_non_finite: bool = True


class Formula(NamedTuple):
    """Makes a plan serve all calls that differ only in their integers, and meet its conditions.

    The core starts a list with the request's `integers`, and then each tensor's offset, sizes,
    strides, buffer's shape and `is_upload`. Each instruction adds one number to that list.
    """

    # An operation's value, then the positions of two numbers, or a constant and 0.
    code: Sequence[tuple[int, int, int]]
    # The positions of the plan's `words`, of each created tensor's sizes and strides, and of the
    # shapes of its `output_types`.
    results: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Record:
    """Allocate the results, and append a node to the tape."""

    kind: ClassVar = PlanKind.RECORD
    created: Sequence[Strided]
    # For each of the schema's returns: a TensorNumber, an int, None, or a list of those.
    returns: Sequence[Any]
    # None when there is nothing to compute.
    step: Step | None
    # The tensors whose storages the step's inputs come from, and its outputs go to.
    inputs: Sequence[int]
    outputs: Sequence[int]
    output_types: Sequence[BufferType]
    numbers: Sequence[Number]
    # Gets the numbers whenever they change, and raises if the op refuses them.
    check_numbers: Callable[[Sequence[float]], None] | None
    # The true sizes of padded dimensions. With a formula, the starts of views come before them.
    words: Sequence[int] = ()
    formula: Formula | None = None
    is_padded: bool = False
    # The sizes that it could have padded, and did not.
    left_exact: Sequence[int] = ()
    # Why a padded argument is cut to its exact shape, and so compiled for each size.
    exact_because: str | None = None


@dataclasses.dataclass(frozen=True)
class Redirect:
    """Call Python in place of recording a node."""

    kind: ClassVar = PlanKind.REDIRECT
    kernel: Kernel


@dataclasses.dataclass(frozen=True)
class Split:
    """Record the op once for each piece, which has some positions in its lists."""

    kind: ClassVar = PlanKind.SPLIT
    pieces: Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Resize:
    """Resize these `out=` tensors, and look the call up again."""

    kind: ClassVar = PlanKind.RESIZE
    targets: Mapping[int, Strided]


@dataclasses.dataclass(frozen=True)
class Pad:
    """Give these tensors' buffers new bounds, and look the call up again."""

    kind: ClassVar = PlanKind.PAD
    bounds: Sequence[tuple[int, Shape]]
    formula: Formula


Plan = Record | Redirect | Split | Resize | Pad


# Profiles. Times are nanoseconds since the epoch.


class Origin(NamedTuple):
    """Where an op comes from. It is known only during a profile or a capture."""

    # The modules and named scopes around it, outermost first.
    scopes: tuple[str, ...]
    # The user's file and line.
    line: str
    # The number that `torch.profiler` has for it, or 0.
    event: int


class Scope(Protocol):
    def leave(self) -> None: ...


class Launch(NamedTuple):
    executable: Any
    # Each node's step.
    calls: Sequence[tuple[Any, Origin | None]]
    time: int
    event: int


class Activity(NamedTuple):
    """An event for `torch.profiler`. Its texts go into JSON as they are."""

    name: str
    start: int
    end: int
    # The host's event that caused it, or 0.
    event: int
    # None for the device.
    thread: int | None
    details: dict[str, str]


class Profile(Protocol):
    def stop(self) -> Sequence[Activity]: ...


# Launches. Slots number a segment's values: input i is -1 - i, and outputs count up from 0.


class Segment(NamedTuple):
    # Each node's step, with its guards, and the slots of its inputs.
    calls: Sequence[tuple[Any, Sequence[int]]]
    # The slots that outlive the segment, and the inputs that it overwrites and nothing else holds.
    live: Sequence[int]
    donatable: Sequence[int]
    # Its scalar operands, apart from doubles.
    words: Sequence[int]
    is_graph: bool
    # Of its first node.
    origin: Origin | None


class Uploader(Protocol):
    """The launcher fills `staging`, then calls `upload`."""

    @property
    def staging(self) -> Any: ...
    @property
    def upload(self) -> Callable[[], Buffer]: ...


class Results(Protocol):
    def consume_with_handlers(self, handlers: Any, /) -> list[Buffer]: ...


class Link(NamedTuple):
    """One launch within a chain. The numbers are registers."""

    execute: Callable[[list[Buffer]], Results]
    handlers: Any
    inputs: Sequence[int]
    # No later link reads these.
    finished: Sequence[int]


class Chain(Protocol):
    def execute(self, arguments: list[Buffer], /) -> Results: ...


class Executable(Protocol):
    @property
    def execute(self) -> Callable[[list[Buffer]], Results]:
        """Takes the inputs, `words` and `doubles`, and then a flag if it has checks or guards.
        Gives the outputs, and with checks their verdicts and a new flag. A chain adds a result
        that is ready once all of it is done."""

    @property
    def all_fine(self) -> Buffer:
        """The flag for a thread that is in no doubt."""

    @property
    def handlers(self) -> Any: ...
    @property
    def outputs(self) -> Sequence[int]: ...
    @property
    def donated(self) -> Sequence[int]: ...
    @property
    def words(self) -> Uploader | None: ...
    @property
    def doubles(self) -> Uploader | None: ...
    @property
    def working_bytes(self) -> int: ...
    def is_set(self, flag: Buffer, /) -> bool: ...
    def failures(self, flags: Buffer, /) -> list[tuple[int, int, Exception]]:
        """For each failed check: its step's position among those that check, its own within that
        step, and its error."""


class Pending(Protocol):
    """An executable that is being compiled or loaded. Once done, it has a result or an error."""

    @property
    def is_done(self) -> bool: ...
    @property
    def result(self) -> Executable | None:
        """None to run the segment op by op."""

    @property
    def error(self) -> BaseException | None: ...
    def wait(self) -> None: ...


# Words that are compiled into a program, each with its position.
Baked = tuple[tuple[int, int], ...]


class Selection(NamedTuple):
    """With neither an executable nor a pending one, the segment runs op by op."""

    executable: Executable | None
    # Whether the launcher may keep the answer.
    is_final: bool
    pending: Pending | None = None
    # The launcher asks again for a segment that has other words.
    baked: Baked = ()


class Collective(Protocol):
    # The launcher puts its thread's flag here. After `execute`, it holds if every rank's did.
    is_fine: Buffer | None

    def execute(self, buffer: Buffer, /) -> Buffer: ...
    def is_finished(self) -> bool: ...
    def wait(self, timeout: float, /) -> None: ...
    def failure(self) -> Exception | None:
        """Waits until the collective has finished, or is known never to."""


Tensors = Sequence[Tensor]
# The number of a `ReduceOp`, and the factor of a PREMUL_SUM.
Reduction = tuple[int, float | Tensor]
# The last collective that a call launched, if it needed any.
Launched = Collective | None


class Group(Protocol):
    """A process group, to which `csrc/launch/backend.cpp` forwards PyTorch's calls."""

    rank: int
    size: int

    def set_timeout(self, seconds: float, /) -> None: ...
    def shutdown(self) -> None: ...
    def barrier(self) -> Launched: ...
    def broadcast(self, x: Tensor, root: int, /) -> Launched: ...
    def all_reduce(self, tensors: Tensors, how: Reduction, /) -> Launched: ...
    def reduce(self, x: Tensor, how: Reduction, root: int, /) -> Launched: ...
    def all_gather(self, outputs: Tensors, x: Tensor, /) -> Launched: ...
    def all_gather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, /) -> Launched: ...
    def all_gather_single(self, outputs: Tensors, inputs: Tensors, /) -> Launched: ...
    def gather(self, outputs: Tensors, x: Tensor, root: int, /) -> Launched: ...
    def scatter(self, output: Tensor, inputs: Tensors, root: int, /) -> Launched: ...
    def reduce_scatter(self, output: Tensor, inputs: Tensors, how: Reduction, /) -> Launched: ...
    def reduce_scatter_single(
        self, outputs: Tensors, inputs: Tensors, how: Reduction, /
    ) -> Launched: ...
    def all_to_all_single(
        self, output: Tensor, x: Tensor, received: list[int], sent: list[int], /
    ) -> Launched: ...
    def all_to_all(self, outputs: Tensors, inputs: Tensors, /) -> Launched: ...
    def send(self, x: Tensor, peer: int, tag: int, /) -> Launched: ...
    def recv(self, x: Tensor, peer: int, tag: int, /) -> Launched: ...
    def start_batch(self) -> None: ...
    def end_batch(self) -> Launched: ...


# Captures. They number the storages that their ops use.


class Captured(NamedTuple):
    # As in a `Segment`.
    calls: Sequence[tuple[Any, Sequence[int]]]
    inputs: Sequence[tuple[int, BufferType]]
    # Each has the slot that ends up in the storage, which may be an input's.
    outputs: Sequence[tuple[int, BufferType, int]]
    is_padded: bool
    origins: Sequence[Origin | None]


class Fingerprint(NamedTuple):
    """Two captures with equal ones do the same."""

    digest: int
    # The storages that stay the same, slice starts, draws and the results' layouts.
    structure: Sequence[int]
    # The scalar operands. A *site* is a position among them.
    numbers: Sequence[float]
    # What was copied from the host.
    uploads: Sequence[Tensor]


class Replay(Protocol):
    """A finished capture. It uses the same storages each time, but for those of `given` tensors,
    which are passed in, and those that it made for `results`, which are new."""

    def watch(self, tensors: Tensors, written: Tensors, written_given: Sequence[int], /) -> None:
        """It fits only while the first keep their storages, layouts and hooks. Each replay raises
        the versions of the others."""

    def let_go(self) -> None:
        """Stops keeping storages alive. It no longer fits once one of them has died."""

    def fits(self, given: Sequence[Tensor], /) -> bool: ...
    def append(
        self,
        given: Sequence[Tensor],
        numbers: Sequence[tuple[int, float]],
        is_first: bool,
        undo: Callable[[int], None] | None,
        /,
    ) -> list[Tensor]:
        """Puts it on the tape with new numbers at some sites, and gives the results.

        A first run stands for the captured call itself. It writes the very tensors that the call
        made, gives none, and does not read CPU tensors again. `undo` is as for `undo_on_failure`,
        and is also called if the replay cannot be launched.
        """

    def writes(self, tensor: Tensor, /) -> bool:
        """Whether the tensor's storage is one that every replay writes."""

    def written_mirrors(self) -> set[int]: ...
    def fingerprint(self) -> Fingerprint: ...
    def segment(self) -> Segment | None:
        """The one that the launcher is likely to ask for, unless there is nothing to run."""

    def has_refused(self) -> bool: ...


class Snapshot(Protocol):
    def is_unchanged(self) -> bool:
        """Whether its places hold the very same objects."""


class Graph(Protocol):
    """What `csrc/capture/graph.cpp` forwards the calls of a `torch.accelerator.Graph` to."""

    def capture_begin(self) -> None: ...
    def capture_end(self) -> None: ...
    def instantiate(self) -> None: ...
    def replay(self) -> None: ...
    def reset(self) -> None: ...
    def debug_dump(self, path: str, /) -> None: ...


# Hooks


@dataclasses.dataclass(frozen=True)
class EarlyHooks:
    """Set when the device is registered, which is before JAX is imported."""

    # Starts the runtime, and sets the `Hooks`.
    start: Callable[[], None]
    # Dynamo's switch, which the core turns off around every other hook.
    set_eval_frame: Callable[[Any], Any]
    # Gets `keep_graph`.
    new_graph: Callable[[bool], Graph]
    # For `torch.profiler`, with the text of its `custom_profiler_config`.
    start_profile: Callable[[str], Profile]
    origin_of_op: Callable[[int], Origin]
    # For a `record_function`.
    enter_scope: Callable[[str], Scope]


@dataclasses.dataclass(frozen=True)
class Hooks:
    # From an op's name and its overload's.
    find_operator: Callable[[str, str], OpOverload]
    # For each argument, None if its numbers are in the cache key, else those that still are.
    describe_parameters: Callable[[OpOverload], Sequence[Sequence[float] | None]]
    describe_view: Callable[[ViewRequest], View]
    # For a call whose tensors are all known. It may look at dtypes, and at sizes once they are
    # rounded up to powers of two, but not at operands.
    may_compute_known: Callable[[OpOverload, Sequence[Any]], bool]
    make_plan: Callable[[PlanRequest], Plan]
    # For an op that the recorder has not claimed.
    run_unclaimed: Kernel
    plan_replay: Callable[[Captured], Record]
    # Gives these bounds to the tensor's buffer.
    pad_buffer: Callable[[Tensor, Sequence[int]], None]
    # Gets the shape of each small matrix of int64, int32 or bool that is uploaded.
    note_ids: Callable[[int, int], None]
    choose_executable: Callable[[Segment], Selection]
    # Gets the length of a segment of fused ops, and why it ends there.
    note_cut: Callable[[int, str], None]
    upload: Callable[[memoryview, torch.dtype, Sequence[int]], Buffer]
    # Gives the bytes, as an object with Python's buffer protocol.
    download: Callable[[Buffer], Any]
    # Gives what `download` takes later, in the buffer's place. Like a buffer, it has `is_ready`.
    begin_download: Callable[[Buffer], Any]
    bytes_on_device: Callable[[torch.dtype, Sequence[int]], int]
    # Turns the exception of a launch into the one that the user gets.
    explain: Callable[[Exception], Exception]
