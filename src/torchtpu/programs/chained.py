"""A variant that runs as a chain of stages, each of which is a variant too."""

from collections.abc import Callable, Mapping

from torchtpu.graph.chains import Chain, Key, Link
from torchtpu.graph.executable import Executable
from torchtpu.graph.program import Interface, Program
from torchtpu.native.protocol import Origin
from torchtpu.programs.compile_pool import Task
from torchtpu.programs.variants import Variant
from torchtpu.runtime import client


class Chained(Variant):
    def __init__(
        self,
        program: Program,
        interface: Interface,
        chain: Chain,
        start_stage: Callable[[Link, Origin | None], Variant],
    ) -> None:
        super().__init__(program, interface)
        self._chain, self._start_stage = chain, start_stage

    def start(self, origin: Origin | None, is_awaited: bool) -> Variant:
        self._is_awaited = is_awaited
        links = self._chain.distinct.items()
        tasks = {key: self._start_stage(link, origin).task for key, link in links}
        self.task = Task(lambda: self._join(tasks), is_awaited, after=[*tasks.values()])
        return self

    def _join(self, tasks: Mapping[Key, Task]) -> Executable:
        chain, stages = self._chain, {key: task.get() for key, task in tasks.items()}
        execute = chain.launcher({key: (x.execute, x.handlers) for key, x in stages.items()})
        temporaries = chain.temporary_bytes(
            {key: stage.temporary_bytes for key, stage in stages.items()},
            lambda buffer: client.bytes_on_device(buffer.dtype, buffer.shape),
        )
        executable = Executable(self._program, self.interface, execute, temporaries)
        executable.stages = [(stages[link.key], link.calls) for link in chain.links]
        return executable
