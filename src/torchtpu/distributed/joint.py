"""Launches a program that holds collectives. The ranks compare one header, and then all launch."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch.distributed as dist

from torchtpu.cache import disk
from torchtpu.distributed import nodes, teams
from torchtpu.distributed.launches import Ranks
from torchtpu.distributed.pieces import Pieces
from torchtpu.graph import chains
from torchtpu.graph.executable import Executable
from torchtpu.graph.guarding import Share
from torchtpu.graph.program import Interface, Program
from torchtpu.native import core
from torchtpu.programs import reasons, replicas
from torchtpu.runtime import client, compiler, jax_internals, user_options
from torchtpu.runtime.digest import digest
from torchtpu.runtime.lru import Lru
from torchtpu.runtime.notices import warn_once

# The low bits of a header's second number say which forms a rank has compiled.
_HAS_WHOLE, _HAS_PIECES, _FORM_BITS = 1, 2, 2
# Whether these are needed depends on what a rank did earlier.
_BOOKKEEPING = ("_copy_from", "repad")

Run = Callable[[list[jax.Array]], list[jax.Array]]

_executables: Lru[tuple[int, Interface], Executable] = Lru(256)


def executable_for(program: Program, interface: Interface) -> Executable:
    """Nothing is baked in, since the ranks must run the same code, and their starts may differ."""
    key = user_options.name_with(program.digest), interface
    return _executables.get(key) or _executables.put(
        key, Executable(program, interface, _Joint(program, interface).execute, 0)
    )


class _Results(NamedTuple):
    arrays: list[jax.Array]

    def consume_with_handlers(self, _: object) -> list[jax.Array]:
        return self.arrays


class _Joint:
    def __init__(self, program: Program, interface: Interface) -> None:
        self._program, self._interface = program, interface
        calls = [call for step in program.steps for call in step.collectives]
        self._groups = (*dict.fromkeys(ranks for _, ranks in calls),)
        # Which ranks make up a group differs from rank to rank.
        texts = (f"{text} in its group {self._groups.index(ranks)}" for text, ranks in calls)
        self._description = f"a program with {', '.join(texts)}"
        self._ops = [step.name for step in program.steps if step.name not in _BOOKKEEPING]
        self._outline = digest(self._ops)
        self._forms: dict[tuple[Ranks, ...], _Forms] = {}

    def execute(self, arguments: list[jax.Array]) -> _Results:
        groups, is_spmd = self._groups, core().is_spmd()
        timeout = max(map(teams.timeouts.__getitem__, groups))
        if is_spmd:
            groups = (*dict.fromkeys([*groups, (*range(dist.get_world_size()),)]),)
        if groups not in self._forms:
            team = teams.team_for(groups, self._description, timeout)
            self._forms[groups] = _Forms(self._program, self._interface, team, timeout)
        forms = self._forms[groups]
        channel = forms.team.channel
        state = self._outline >> _FORM_BITS << _FORM_BITS | sum(forms.compiled)
        headers = channel.announce(self._description, timeout, forms.name, state)
        if is_spmd:
            self._require_alike([h.second >> _FORM_BITS for h in headers], channel.ranks)
        form = self._form_for([header.first for header in headers], forms)
        if not all(header.second & form for header in headers):
            forms.compile(form)
            channel.compare(f"the first launch of {self._description}", timeout)
        *results, done = forms.compiled[form](arguments)
        channel.follow(self._description, timeout, done)
        return _Results(results)

    def _form_for(self, names: Sequence[int], forms: "_Forms") -> int:
        if forms.team.layout and len({*names}) == 1:
            return _HAS_WHOLE
        warn_once(
            "pieces",
            f"In one program, {_first_two(names, forms.team.channel.ranks)} have the same "
            "collectives, but other work or other shapes around them. So each collective is "
            "launched by itself. To avoid that, give the ranks equal shapes and equal work.",
        )
        return _HAS_PIECES

    def _require_alike(self, outlines: Sequence[int], ranks: Ranks) -> None:
        if len({*outlines}) > 1:
            names = ", ".join(self._ops[:20])
            raise dist.DistBackendError(
                "The ranks disagree: in a function marked spmd_safe, "
                f"{_first_two(outlines, ranks)} made the same collectives, but other ops "
                f"around them. This rank's began with {names}. Remove the mark, or the difference."
            )


def _first_two(values: Sequence[int], ranks: Ranks) -> str:
    other = next((rank for rank, v in zip(ranks, values, strict=True) if v != values[0]), ranks[1])
    return f"rank {ranks[0]} and rank {other}"


class _Forms:
    """The program for one team: whole, and in pieces for ranks whose programs differ."""

    def __init__(
        self, program: Program, interface: Interface, team: teams.Team, timeout: float
    ) -> None:
        self._program, self._interface, self._timeout = program, interface, timeout
        self.team = team
        self.compiled: dict[int, Run] = {}
        self._lowered = functools.cache(self._lower)
        self._chain = chains.split(program, interface)
        links = self._chain.links if self._chain else ()
        # The whole form's programs, in the order of their launches.
        order = [link.key for link in links] or [(program.digest, interface)]
        self._programs: dict[chains.Key, Program] = {link.key: link.stage for link in links} or {
            order[0]: program
        }
        # A step's digest covers its own group's ranks, so ranks compare the code that XLA gets.
        self._key = digest(program.digest, interface, team.layout)
        self._names = {key: user_options.name_with(self._name_of(key)) for key in self._programs}
        self.name, self._options = digest([*map(self._names.get, order)]), user_options.current()

    def _name_of(self, key: chains.Key) -> int:
        if saved := disk.load_plan(saved_as := digest(key, self.team.layout)):
            return int(saved)
        name = digest(self._lowered(key, client.device()).program.as_text())
        disk.store_plan(saved_as, str(name).encode())
        return name

    def _function(self, share: Share) -> Callable[..., list[jax.Array]]:
        """Its last result tells when it is done, as the others may be donated before that."""
        self._program.trace_steps()
        function = self._program.function(self._interface.outputs, share=share)
        return functools.wraps(function)(lambda *given: [*function(*given), jnp.ones((), bool)])

    def _lower(self, key: chains.Key, device: Any) -> compiler.Lowered:
        program, (_, interface) = self._programs[key], key
        share = nodes.once_for_each_verdict(self.team.channel.ranks)
        program.trace_steps()
        function = (
            program.function(interface.outputs, share=share)
            if self._chain
            else self._function(share)
        )
        with nodes.laid_out(self.team.layout):
            return compiler.lower(function, program.argument_types(), interface.donated, device)

    def _executable(self, key: chains.Key) -> Any:
        tell = functools.partial(reasons.tell, self._programs[key], key[1], None)
        lower, devices = functools.partial(self._lowered, key), self.team.channel.devices
        return replicas.executable(self._names[key], lower, devices, tell, self._options)

    def _whole(self) -> Run:
        if not (chain := self._chain):
            whole = self._executable(*self._programs)
            return lambda given: jax_internals.launch_in_order(whole, given)
        stages = {}
        for key, stage in self._programs.items():
            first_shards = [operator.itemgetter(0)] * len(stage.result_types(key[1].outputs))
            stages[key] = self._executable(key).execute_sharded, first_shards
        execute = chain.launcher(stages)

        def run(arguments: list[jax.Array]) -> list[Any]:
            with jax_internals.in_order():
                return execute(arguments).consume_with_handlers(None)

        return run

    def compile(self, form: int) -> None:
        if form == _HAS_WHOLE and form not in self.compiled:
            self.compiled[form] = self._whole()
        elif form not in self.compiled:
            function = self._function(nodes.all_fine)  # Their checks may differ too.
            described = function, self._program.argument_types(), self._interface.donated
            self.compiled[form] = Pieces(self._key, *described, self._timeout)
        self._lowered.cache_clear()
