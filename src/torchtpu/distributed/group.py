"""A process group's collectives, in terms of tensors. The C++ backend calls these methods.

Each returns the last collective that it launched, or None if it needed none.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtpu import device
from torchtpu.distributed import nodes, teams, uneven, watchdog
from torchtpu.distributed.channel import Channel, eager_channel_for
from torchtpu.distributed.collective import Collective
from torchtpu.distributed.launches import Ranks
from torchtpu.native import core
from torchtpu.native.protocol import Reduction, Tensors
from torchtpu.ops.kit.table import require
from torchtpu.runtime import job, launch

Launched = Collective | None

_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def create_backend(options: Any) -> Any:
    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    if not options.global_ranks_in_group:  # The default group.
        place = options.store, options.group_rank, options.group_size
    else:
        place = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    if len(ranks) > 1:
        launch.check_ranks_will_cooperate()
        joined = job.announce(*place, options.timeout)
        device.init()
        watchdog.start(joined)
        core().note_job()
        if len(ranks) == joined.size:  # A subgroup may never need a program of its own.
            eager_channel_for(ranks, options.timeout.total_seconds())
    group = Group(options.group_id, ranks, options.group_rank, options.timeout.total_seconds())
    return core().make_backend(group)


@contextlib.contextmanager
def _outside_spmd() -> Iterator[None]:
    """For the calls in which ranks play different parts."""
    if was_inside := core().is_spmd():
        core().set_spmd(False)
    try:
        yield
    finally:
        if was_inside:
            core().set_spmd(True)


class _Transfer(NamedTuple):
    source: int
    destination: int
    tensor: Tensor
    is_sent: bool
    tag: int = 0


class Group:
    def __init__(self, name: str, ranks: tuple[int, ...], rank: int, timeout: float) -> None:
        self._name, self.ranks = name, ranks
        self.set_timeout(timeout)
        self.rank, self.size = rank, len(ranks)
        self._batch: list[_Transfer] | None = None
        self._last: Launched = None
        self._is_default = False
        # For each type of row, how many an uneven all-to-all last had room for.
        self._rooms: dict[str, int] = {}

    def set_timeout(self, seconds: float) -> None:
        self._timeout = teams.timeouts[self.ranks] = seconds

    def shutdown(self) -> None:
        if self._last and watchdog.is_healthy():
            device.synchronize()

    def barrier(self) -> Launched:
        if self.size > 1:
            self._last = self._channel("A barrier").signal(self._titled("barrier"), self._timeout)
        return self._last

    def broadcast(self, x: Tensor, root: int) -> Launched:
        title = f"broadcast from rank {self.ranks[root]}"
        result = self._run(title, x, x.shape, "broadcast", root)
        return self._deliver([x] if self.rank != root or _is_in_program() else [], [result])

    def all_reduce(self, tensors: Tensors, reduction: Reduction) -> Launched:
        return self._deliver(tensors, [self._reduced("all_reduce", x, reduction) for x in tensors])

    @_outside_spmd()
    def reduce(self, x: Tensor, reduction: Reduction, root: int) -> Launched:
        result = self._reduced(f"reduce to rank {self.ranks[root]}", x.clone(), reduction)
        return self._deliver([x] if self.rank == root else [], [result])

    def all_gather(self, outputs: Tensors, x: Tensor) -> Launched:
        self._check_parts("all_gather", outputs, x, self.rank)
        if all(output.numel() == x.numel() for output in outputs):
            return self._deliver(outputs, self._gathered("all_gather", x).unbind())
        outputs[self.rank].copy_(x.view_as(outputs[self.rank]))
        for root, output in enumerate(outputs):
            self.broadcast(output, root)
        return self._last

    def all_gather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors) -> Launched:
        for position, x in enumerate(inputs):
            self.all_gather([of_rank[position] for of_rank in outputs], x)
        return self._last

    def all_gather_single(self, outputs: Tensors, inputs: Tensors) -> Launched:
        for output, x in zip(outputs, inputs, strict=True):
            _check_sizes("all_gather_single", output, x, self.size)
            title = f"all_gather into {[*output.shape]}"
            self._deliver([output], [self._run(title, x, output.shape, "all_gather")])
        return self._last

    @_outside_spmd()
    def gather(self, outputs: Tensors, x: Tensor, root: int) -> Launched:
        if self.rank == root:
            self._check_parts("gather", outputs, x, *range(self.size))
        return self._deliver(outputs, self._gathered(f"gather to rank {self.ranks[root]}", x))

    @_outside_spmd()
    def scatter(self, output: Tensor, inputs: Tensors, root: int) -> Launched:
        if self.rank == root:
            self._check_parts("scatter", inputs, output, *range(self.size))
        x = _stacked(inputs, output) if inputs else output.new_empty(self.size, *output.shape)
        title = f"scatter from rank {self.ranks[root]}"
        return self._deliver([output], [self._run(title, x, output.shape, "scatter", root)])

    def reduce_scatter(self, output: Tensor, inputs: Tensors, reduction: Reduction) -> Launched:
        self._check_parts("reduce_scatter", inputs, output, self.rank)
        if all(x.numel() == output.numel() for x in inputs):
            return self.reduce_scatter_single([output], [_stacked(inputs, output)], reduction)
        results = [self._reduced("reduce_scatter", x.clone(), reduction) for x in inputs]
        return self._deliver([output], [results[self.rank]])

    def reduce_scatter_single(
        self, outputs: Tensors, inputs: Tensors, reduction: Reduction
    ) -> Launched:
        for output, x in zip(outputs, inputs, strict=True):
            _check_sizes("reduce_scatter_single", x, output, self.size)
            x, op = _prepared(x, reduction)
            title = f"reduce_scatter ({op}) into {[*output.shape]}"
            result = self._run(title, x, output.shape, "reduce_scatter", op)
            self._deliver([output], [result])
        return self._last

    def all_to_all_single(
        self, output: Tensor, x: Tensor, output_sizes: list[int], input_sizes: list[int]
    ) -> Launched:
        received, sent = self._split(output, output_sizes), self._split(x, input_sizes)
        # Outside a program, another rank's parts may be uneven although this one's are not.
        is_even = len({*received, *sent}) == 1 and _is_in_program()
        if (output_sizes or input_sizes) and not is_even:
            _check_sizes("all_to_all_single", output, x, None)
            if output.shape[1:] != x.shape[1:]:
                received = [rows * math.prod(output.shape[1:]) for rows in received]
                x, sent = x.flatten(), [rows * math.prod(x.shape[1:]) for rows in sent]
            with _outside_spmd():
                spread = self._exchanged(x, sent, received)
                return self._deliver([output], [uneven.closed_up(spread, received)])
        _check_sizes("all_to_all_single", output, x, 1)
        return self._deliver([output], [self._run("all_to_all", x, x.shape, "all_to_all")])

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Launched:
        self._check_parts("all_to_all", outputs, inputs[0])
        self._check_parts("all_to_all", inputs, outputs[0])
        targets = outputs
        if not all(x.dim() and x.shape[1:] == inputs[0].shape[1:] for x in (*inputs, *outputs)):
            inputs, targets = ([x.flatten() for x in parts] for parts in (inputs, outputs))
        sent, received = [*map(len, inputs)], [*map(len, targets)]
        if len({*sent, *received}) == 1 and _is_in_program():
            x = torch.stack([*inputs])
            return self._deliver(outputs, self._run("all_to_all", x, x.shape, "all_to_all"))
        with _outside_spmd():
            parts = self._exchanged(uneven.joined(inputs), sent, received).chunk(self.size)
            return self._deliver(outputs, [x[:n] for x, n in zip(parts, received, strict=True)])

    def _exchanged(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Each rank's rows, with equal room. The host waits to learn the largest part."""
        if self.size == 1:
            require(sent == received, f"all_to_all cannot send {sent} rows, and get {received}.")
            return x.clone()
        row = f"{str(x.dtype).removeprefix('torch.')}{[*x.shape[1:]]}"
        numbers = max(sent), uneven.checksum(self.rank, sent, received)
        channel = self._channel("An all-to-all with uneven split sizes")
        title = self._titled(f"all_to_all with split sizes, of rows of {row}")
        try:
            headers = channel.compare(title, self._timeout, *numbers)
        except dist.DistBackendError:
            device.synchronize()  # Or the next read would report a lost peer again.
            raise
        if sum(header.second for header in headers):
            sizes = torch.tensor([sent, received], device="cpu") * math.prod(x.shape[1:])
            table = self._gathered("all_gather", sizes.to("tpu")).cpu()
            raise uneven.disagreement(table, self.ranks)
        largest = max(header.first for header in headers)
        room = self._rooms[row] = uneven.room_for(largest, self._rooms.get(row, 1))
        uneven.announce(sent, received, room)
        spread = uneven.spread(x, sent, room)
        return self._run("all_to_all", spread, spread.shape, "all_to_all")

    def send(self, x: Tensor, peer: int, tag: int) -> Launched:
        return self._submit(_Transfer(self.rank, peer, x, True, tag))

    def recv(self, x: Tensor, peer: int, tag: int) -> Launched:
        return self._submit(_Transfer(peer, self.rank, x, False, tag))

    def start_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Launched:
        batch, self._batch = self._batch, None
        return self._transfer(batch or [])

    def _submit(self, transfer: _Transfer) -> Launched:
        require(
            min(transfer[:2]) >= 0 and max(transfer[:2]) < self.size,
            f"Cannot send from rank {transfer.source} to rank {transfer.destination} in a group "
            f"of {self.size}. Name another rank of the group.",
        )
        if self._batch is None:
            return self._transfer([transfer])
        self._batch.append(transfer)
        return None

    @_outside_spmd()
    def _transfer(self, transfers: Sequence[_Transfer]) -> Launched:
        """In an order that all ranks agree on, or crossed sends would wait for each other."""
        own = [transfer for transfer in transfers if transfer.source == transfer.destination]
        targets = [transfer.tensor for transfer in own if not transfer.is_sent]
        results = [transfer.tensor.clone() for transfer in own if transfer.is_sent]
        require(
            [(x.dtype, x.shape) for x in targets] == [(x.dtype, x.shape) for x in results],
            "What a rank sends to itself must match what it receives from itself in that batch.",
        )
        for transfer in sorted(transfers, key=lambda t: (t.source, t.destination, t.tag)):
            source, destination = self.ranks[transfer.source], self.ranks[transfer.destination]
            if source == destination:
                continue
            x, pair = transfer.tensor, (min(source, destination), max(source, destination))
            title = f"a send from rank {source} to rank {destination} (tag {transfer.tag})"
            result = self._run(title, x, x.shape, "send", pair.index(source), ranks=pair)
            if not transfer.is_sent:
                targets.append(x)
                results.append(result)
        return self._deliver(targets, results)

    def _reduced(self, title: str, x: Tensor, reduction: Reduction) -> Tensor:
        x, op = _prepared(x, reduction)
        return self._run(f"{title} ({op})", x, x.shape, "all_reduce", op)

    def _gathered(self, title: str, x: Tensor) -> Tensor:
        return self._run(title, x, (self.size, *x.shape), "all_gather")

    def _run(
        self,
        title: str,
        x: Tensor,
        result_shape: Sequence[int],
        kind: str,
        option: Any = "",
        ranks: Ranks = (),
    ) -> Tensor:
        """With `ranks` it is a program of its own, wherever it is called."""
        self._become_default()
        if self.size == 1:
            return x.reshape(result_shape).clone()
        if _is_in_program() and not ranks:
            self._last = None
            if x.numel() == 0:
                return x.new_empty(result_shape)
            return nodes.OP(x.detach(), result_shape, kind, str(option), self.ranks)
        description = self._titled(f"{title} of {str(x.dtype).removeprefix('torch.')}{[*x.shape]}")
        result, self._last = self._channel("A send or a receive", ranks, description).launch(
            description, self._timeout, x, result_shape, kind, option
        )
        return result

    def _become_default(self) -> None:
        """Given no backend's name, PyTorch takes the group for gloo's, and DDP then fails."""
        if not self._is_default:
            self._is_default = True
            group = dist.distributed_c10d._resolve_process_group(self._name)  # type: ignore[arg-type]
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)

    def _titled(self, text: str) -> str:
        return f"{text} in group {self._name}"

    def _channel(self, what: str, ranks: Ranks = (), description: str = "") -> Channel:
        """For a launch that no program can hold. It follows all that has been recorded."""
        core().refuse_in_capture(what, "Call it outside the captured step.")
        core().flush()
        return eager_channel_for(ranks or self.ranks, self._timeout, description or what.lower())

    def _deliver(self, targets: Tensors, results: Tensors | Tensor) -> Launched:
        for target, result in zip(targets, results, strict=False):
            target.copy_(result.reshape(target.shape))
        return self._last

    def _split(self, x: Tensor, sizes: list[int]) -> list[int]:
        rows = len(x) if x.dim() else -1
        require(
            (len(sizes), sum(sizes)) == (self.size, rows) if sizes else rows % self.size == 0,
            f"all_to_all_single: a tensor of size {[*x.shape]} cannot be split into "
            f"{sizes or 'equal parts'} for {self.size} ranks. Give one size for each rank.",
        )
        return sizes or [rows // self.size] * self.size

    def _check_parts(self, name: str, parts: Tensors, like: Tensor, *same_size: int) -> None:
        require(
            len(parts) == self.size,
            f"{name} needs one tensor for each of {self.size} ranks, but got {len(parts)}.",
        )
        for rank, part in enumerate(parts):
            _check_sizes(name, part, like, 1 if rank in same_size else None)


def _is_in_program() -> bool:
    return core().is_capturing() or core().is_spmd()


def _check_sizes(name: str, whole: Tensor, part: Tensor, count: int | None) -> None:
    require(
        whole.dtype == part.dtype,
        f"{name} needs tensors of one dtype, but got {whole.dtype} and {part.dtype}.",
    )
    require(
        count is None or whole.numel() == count * part.numel(),
        f"{name}: a tensor of size {[*whole.shape]} must have {count} times the elements of the "
        f"one of size {[*part.shape]}.",
    )


def _stacked(parts: Tensors, like: Tensor) -> Tensor:
    return torch.stack([part.reshape(like.shape) for part in parts])


def _prepared(x: Tensor, reduction: Reduction) -> tuple[Tensor, str]:
    op = _REDUCE_OPS[reduction[0]]
    is_inexact = x.is_floating_point() or x.is_complex()
    is_refused = {
        **dict.fromkeys(("BAND", "BOR", "BXOR"), is_inexact),
        **dict.fromkeys(("MIN", "MAX", "PRODUCT"), x.is_complex()),
        "AVG": x.dtype == torch.bool,
        "PREMUL_SUM": not is_inexact,
    }
    require(not is_refused.get(op), f"Cannot use ReduceOp.{op} with {x.dtype}. Convert it first.")
    return (
        ((x * reduction[1]).to(x.dtype).reshape(x.shape), "SUM") if op == "PREMUL_SUM" else (x, op)
    )
