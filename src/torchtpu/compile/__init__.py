"""`torch.compile` and `torch.export`, through the same lowerings and cache as eager code."""

from typing import Any


def export(program: Any, *, embed_weights: bool = True) -> Any:
    """Turn a `torch.export.ExportedProgram` into StableHLO, as a `jax.export.Exported`.

    `str()` gives the module's text. Its arguments are the program's tensor inputs, flattened.
    Without `embed_weights`, the parameters, buffers and constants come before them.
    """
    from torchtpu.compile.stablehlo import export_program  # Imports JAX.

    return export_program(program, embed_weights)
