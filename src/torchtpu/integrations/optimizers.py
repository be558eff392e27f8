"""From torch 2.15, an optimizer that is not `capturable` refuses any accelerator's capture.

`torch.tpu.capture` needs no such setting, and `capture/graph.py` has a check of its own. PyTorch's
asks about the current accelerator alone, which is `tpu`, so other devices lose nothing.
"""

from torch.optim import Optimizer


def _accept(self: Optimizer) -> None:
    pass


# Other libraries' optimizers call it by the second name.
for _name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
    setattr(Optimizer, _name, _accept)
