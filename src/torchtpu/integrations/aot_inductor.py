"""Refuses AOTInductor for `tpu` graphs. Its own error is an assertion, with no remedy."""

import sys
from typing import Any

from torchtpu.compile import backend

# Its package does not have it as an attribute until its import has returned.
compile_fx: Any = sys.modules["torch._inductor.compile_fx"]
_compile_ahead = compile_fx.compile_fx_aot


def _unless_on_tpu(graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if backend.uses_tpu(graph, inputs):
        raise NotImplementedError(
            "AOTInductor cannot generate code for tpu. Use torchtpu.export for StableHLO, or "
            "`torchtpu cache export` to ship compiled programs."
        )
    return _compile_ahead(graph, inputs, *args, **kwargs)


compile_fx.compile_fx_aot = _unless_on_tpu
