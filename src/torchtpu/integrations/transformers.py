"""The places where Transformers asks only CUDA, or a list of devices."""

from pathlib import Path
from typing import Any

import torch

from torchtpu import device
from torchtpu.integrations.patching import around, everywhere


def notice_captures(utilities: Any) -> None:
    """Models skip their host reads while a step is captured."""

    @around(utilities, "is_cuda_stream_capturing")
    def _(original: Any) -> bool:
        if utilities.is_torchdynamo_compiling():
            return False
        return device.is_current_stream_capturing() or original()


def offer_flex_attention(utilities: Any) -> None:
    """It is withheld wherever `tpu` is the accelerator, even from models on the CPU."""
    everywhere(utilities, "is_torch_flex_attn_available", utilities.is_torch_available)


def save_the_generator(trainer: Any) -> None:
    """In the Trainer's own file of random states."""

    def path_in(folder: str, arguments: Any) -> Path:
        rank = f"_{arguments.process_index}" if arguments.world_size > 1 else ""
        return Path(folder, f"rng_state{rank}.pth")

    def states_in(path: Path) -> dict[str, Any]:
        with trainer.safe_globals():
            return torch.load(path, weights_only=True)

    @around(trainer.Trainer, "_save_rng_state")
    def _save(original: Any, self: Any, output_dir: str) -> None:
        original(self, output_dir)
        if self.args.device.type == "tpu":
            path = path_in(output_dir, self.args)
            torch.save(states_in(path) | {"tpu": device.get_rng_state()}, path)

    @around(trainer.Trainer, "_load_rng_state")
    def _load(original: Any, self: Any, checkpoint: str | None) -> None:
        original(self, checkpoint)
        if not (checkpoint and (path := path_in(checkpoint, self.args)).is_file()):
            return
        if "tpu" in (states := states_in(path)):
            device.set_rng_state(states["tpu"])
