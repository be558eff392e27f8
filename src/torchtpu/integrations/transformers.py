"""Transformers skips its host reads while a step is captured, but asks only CUDA and XPU."""

import contextlib
import sys
from typing import Any
from unittest import mock

from torchtpu.native import core


def aware_of_capture() -> contextlib.AbstractContextManager[object]:
    module: Any = sys.modules.get("transformers.utils.import_utils")
    if not hasattr(module, "is_cuda_stream_capturing"):
        return contextlib.nullcontext()

    def is_capturing() -> bool:
        return not module.is_torchdynamo_compiling() and core().is_capturing()

    return mock.patch.object(module, "is_cuda_stream_capturing", is_capturing)
