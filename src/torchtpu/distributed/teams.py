"""The ranks that run one program together: those that its groups link, directly or not."""

import collections
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from torchtpu.distributed.channel import Channel, channel_for
from torchtpu.distributed.exchanges import Groups
from torchtpu.distributed.launches import Ranks
from torchtpu.runtime.digest import digest

# In seconds, for each of this rank's groups.
timeouts: dict[Ranks, float] = {}
_teams: dict[tuple[Ranks, ...], "Team"] = {}
_searches: collections.Counter[Ranks] = collections.Counter()


class Team(NamedTuple):
    channel: Channel
    # For each of this rank's groups, the groups of partitions that it is one of. Empty if the
    # members' groups do not divide the team evenly, as those of a mesh's dimension do.
    layout: dict[Ranks, Groups]


def team_for(groups: tuple[Ranks, ...], description: str, timeout: float) -> Team:
    """The groups are in the order in which the program first uses them."""
    if groups not in _teams:
        members = _members(groups, description, timeout)
        ranks = groups[0] if len(groups) == 1 else (*sorted(members),)
        places = {rank: place for place, rank in enumerate(ranks)}
        layout = {}
        for position, own in enumerate(groups):
            parts = sorted({(*map(places.__getitem__, g[position]),) for g in members.values()})
            if {*map(len, parts)} == {len(ranks) / len(parts)}:
                layout[own] = (*parts,)
        is_regular = len(layout) == len(groups)
        _teams[groups] = Team(channel_for(ranks, timeout), layout if is_regular else {})
    return _teams[groups]


def _members(
    groups: tuple[Ranks, ...], description: str, timeout: float
) -> dict[int, Sequence[Ranks]]:
    """Each member's groups, which it posts in the job's store."""
    if len(groups) == 1:
        return dict.fromkeys(groups[0], groups)
    # A rank that is doing something else would post nothing.
    for ranks in [each for each in groups if len(each) == dist.get_world_size()] or groups:
        channel = channel_for(ranks, timeout)
        channel.compare(f"{description}, for the first time", timeout)
    _searches.update(groups)
    job, own = channel.job, [(ranks, _searches[ranks]) for ranks in groups]
    for search in own:
        job.store.set(_key(*search, job.rank), json.dumps(own))
    found, waiting = {job.rank: own}, own.copy()
    while waiting:
        ranks, number = waiting.pop()
        for rank in {*ranks} - found.keys():
            key = _key(ranks, number, rank)
            job.wait_for({rank: key}, description, timeout)
            found[rank] = json.loads(job.store.get(key))
            waiting += found[rank]
    return {rank: [(*ranks,) for ranks, _ in searches] for rank, searches in found.items()}


def _key(ranks: Sequence[int], number: int, rank: int) -> str:
    return f"team/{digest(*ranks):x}/{number}/{rank}"
