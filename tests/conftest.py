import os
import shutil
import tempfile

# Before torch, which may load torchtpu. Tests never touch the user's compiled programs.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TORCH_TPU_HOST_FALLBACK", "error")
os.environ["TORCH_TPU_CACHE_DIR"] = _programs = tempfile.mkdtemp(prefix="torchtpu-tests-")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{_programs}-graphs"

import pytest
import torch

from tests.helpers import forget_programs_in_memory
from torchtpu.runtime import offline, tpu_host
from torchtpu.shapes import places


@pytest.fixture(params=["debug", "strict", "fused"])
def mode(request):
    with torch.tpu.set_eager_mode(request.param):
        yield request.param


@pytest.fixture
def fused():
    with torch.tpu.set_eager_mode("fused"):
        yield


def _skip_for_libtpu(*_):
    pytest.skip("it needs libtpu, which `make test-compiled` installs")


@pytest.fixture
def libtpu():
    if not tpu_host.has_libtpu():
        _skip_for_libtpu()


@pytest.fixture(autouse=True)
def _skip_on_reaching_a_missing_tpu_compiler(monkeypatch):
    """What a test checks on the stand-in before that still counts."""
    if not tpu_host.has_libtpu():
        monkeypatch.setattr(offline, "devices", _skip_for_libtpu)


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    """At their limit some are dropped at random, and a test would count those that come back."""
    if torch.tpu.is_initialized():
        torch.tpu.wait_for_compiles()
        forget_programs_in_memory()


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.tpu.reset_stats()
    places.forget()  # A line of a library would seem to vary, over tests of several sizes.
    yield
    if torch.tpu.is_initialized():
        torch.tpu.synchronize()  # An error that a test left on the device is that test's.


def pytest_unconfigure():
    torch.tpu.wait_for_compiles()
    for folder in (_programs, f"{_programs}-graphs"):
        shutil.rmtree(folder, ignore_errors=True)
