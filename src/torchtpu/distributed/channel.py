"""Launches collectives among one set of ranks."""

from collections.abc import Sequence
from typing import Any

import torch

from torchtpu import device
from torchtpu.distributed import programs
from torchtpu.distributed.collective import Announcement, Collective, Comparison
from torchtpu.distributed.launches import Launch, Ranks
from torchtpu.distributed.lockstep import Header, Lockstep
from torchtpu.distributed.payloads import Payload
from torchtpu.native import core
from torchtpu.runtime import job
from torchtpu.runtime.digest import digest
from torchtpu.runtime.dtypes import jax_dtype

_CONNECTION = "a connection"
_channels: dict[Ranks, "Channel"] = {}


def channel_for(ranks: Ranks, timeout: float, description: str = _CONNECTION) -> "Channel":
    """The first call waits for the other ranks, since XLA gives them only 30 s to connect."""
    if ranks not in _channels:
        channel = Channel(ranks)
        Announcement(channel.job, ranks, description, timeout).meet()
        channel.job.gather(f"connecting {digest(ranks):x}", None, ranks, timeout)
        channel.compare(_CONNECTION, timeout)
        _channels[ranks] = channel
    return _channels[ranks]


def eager_channel_for(ranks: Ranks, timeout: float, description: str = _CONNECTION) -> "Channel":
    """From outside the launcher. What the device has yet to do would use up those 30 s."""
    if ranks not in _channels:
        device.synchronize()
    return channel_for(ranks, timeout, description)


class Channel:
    def __init__(self, ranks: Ranks) -> None:
        joined = job.current()
        assert joined
        self.job, self.ranks = joined, ranks
        self.devices = tuple(joined.devices[rank] for rank in ranks)
        self._lockstep = Lockstep(programs.compiled(programs.agreement, self.devices, len(ranks)))

    def compare(
        self, description: str, timeout: float, first: int = 0, second: int = 0
    ) -> list[Header]:
        """Waits for each rank's two numbers, and raises unless the descriptions are the same."""
        comparison = Comparison(self.job, self.ranks, description, timeout, self._lockstep)
        return comparison.exchange(first, second)

    def announce(self, description: str, timeout: float, first: int, second: int) -> list[Header]:
        """The same, before a launch that `follow` is told of. It does not wait for the device."""
        headers = Announcement(self.job, self.ranks, description, timeout).exchange(first, second)
        return headers or self.compare(description, timeout, first, second)

    def follow(self, description: str, timeout: float, done: Any) -> None:
        """Has the watchdog look after a launch on which the ranks have agreed already."""
        Launch(self.job, self.ranks, description, timeout).follow(done)

    def signal(self, description: str, timeout: float) -> Collective:
        """A collective with no data."""
        token = torch.zeros(2, dtype=torch.int32).to("tpu")
        return self.launch(description, timeout, token, token.shape, "broadcast", 0)[1]

    def launch(
        self,
        description: str,
        timeout: float,
        x: torch.Tensor,
        result_shape: Sequence[int],
        kind: str,
        option: Any,
    ) -> tuple[torch.Tensor, Collective]:
        """Ranks that give the same description must run the same program.

        An all-reduce reuses the memory of `x`, unless another tensor shares its contents.
        """
        if x.numel() == 0:
            return x.new_empty(result_shape), self.signal(description, timeout)
        if x.is_complex():
            parts = torch.view_as_real(x.resolve_conj()), (*result_shape, 2)
            result, launched = self.launch(description, timeout, *parts, kind, option)
            return torch.view_as_complex(result), launched
        shapes = (tuple(size for size in shape if size != 1) for shape in (x.shape, result_shape))
        payload = Payload(kind, option, jax_dtype(x.dtype), *shapes)
        is_reduction = kind == "all_reduce"
        launched = Collective(self.job, self.ranks, description, timeout, self._lockstep)
        described = payload, len(self.ranks), is_reduction
        launched.program = programs.compiled(programs.guarded, self.devices, *described)
        result = x.new_empty(result_shape)
        core().launch_collective(x, result, launched, is_reduction)
        if device.get_eager_mode() == "debug":
            device.synchronize()
        return result, launched
