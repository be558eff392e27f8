"""On a machine with a GPU, which a mock of CUDA's count stands for."""

import pytest

from tests.helpers import error_of_python, run_python

WITH_A_GPU = "import torch; torch.cuda.device_count = lambda: 1\n"


def test_the_cpu_takes_a_gpus_place_only_when_asked_to():
    error = error_of_python(WITH_A_GPU + "import torchtpu", TORCH_TPU_PLATFORM=None)
    assert "has a GPU" in error and "TORCH_TPU_PLATFORM=cpu" in error


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("opt_ready_stream && opt_parent_stream INTERNAL ASSERT FAILED", "one accelerator"),
        ("own", "own"),
    ],
)
def test_autograds_assertion_about_streams_is_explained(fault, words):
    code = f"""{WITH_A_GPU}import torchtpu
def fail(_): raise RuntimeError({fault!r})
(x := torch.ones(1, requires_grad=True)).register_hook(fail)
try: x.sum().backward()
except RuntimeError as error: print(error)"""
    assert words in run_python(code, TORCH_TPU_PLATFORM="cpu", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
