"""PyTorch has one accelerator in a process, and `tpu` takes CUDA's place."""

import os
from typing import Any

import torch

from torchtpu.runtime.platform import chosen_platform


def check_no_gpu_is_displaced() -> None:
    """Libraries choose the accelerator, and would move from the GPU to the CPU."""
    if chosen_platform() == "cpu" and not os.environ.get("TORCH_TPU_PLATFORM") and _has_gpu():
        raise RuntimeError(
            "This machine has a GPU and no TPU. torchtpu would take CUDA's place as PyTorch's "
            "accelerator, and then run on the CPU. To use CUDA, do not import torchtpu. To have "
            "the GPU stand in for a TPU, install JAX's CUDA plugin, and let JAX_PLATFORMS allow "
            "it. To use the CPU all the same, set TORCH_TPU_PLATFORM=cpu."
        )


def explain_cudas_backward() -> None:
    """Autograd asserts that the streams which it meets are the accelerator's."""
    if not _has_gpu():
        return
    run = torch.autograd._engine_run_backward

    def run_and_explain(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except RuntimeError as error:
            if "INTERNAL ASSERT" not in str(error) or "stream" not in str(error):
                raise
            raise RuntimeError(
                "A backward pass cannot use CUDA tensors once torchtpu is imported, since PyTorch "
                'has one accelerator in a process. Move them to "tpu", or use another process.'
            ) from error

    torch.autograd._engine_run_backward = run_and_explain


def _has_gpu() -> bool:
    return torch.cuda.device_count() > 0  # Unlike `is_available`, this leaves forking safe.
