"""What importing does, each case in a process of its own."""

import os

import pytest

from tests.helpers import error_of_python, finish, run_python, start_python
from torchtpu.native import loader
from torchtpu.runtime.platform import keep_libtpu_off_the_network


@pytest.fixture
def with_chip(tmp_path):
    """Code that shows torchtpu a PCI bus with one v6e chip."""
    (chip := tmp_path / "0000:00:04.0").mkdir()
    (chip / "vendor").write_text("0x1ae0\n")
    (chip / "device").write_text("0x006f\n")
    return f"import _torchtpu_early.chips as c; c._PCI_DEVICES = c.Path({str(tmp_path)!r})\n"


def test_a_bare_import_of_torch_registers_only_with_a_chip_or_a_platform(with_chip):
    code = "import torch; print(hasattr(torch, 'tpu'))"
    assert run_python(code) == "False"
    assert run_python(code, TORCH_TPU_PLATFORM="cpu") == "True"
    assert run_python(with_chip + code) == "True"


@pytest.mark.parametrize("name", ["torchtpu", "torch_tpu"])
def test_importing_starts_nothing(name):
    code = f"""
        import {name}, sys, torch
        torch.manual_seed(1), torch.tpu.stats(), torch.tpu.set_eager_mode("fused")
        torch.ones(1, requires_grad=True).sum().backward()
        print(torch.accelerator.is_available(), torch.tpu.is_initialized(), "jax" in sys.modules)
    """
    assert run_python(code, TORCH_TPU_PLATFORM="cpu") == "True False False"


def test_using_the_device_leaves_global_state_alone_and_serves_older_threads():
    code = """
        import logging, pickle, random, signal, sys, threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, sympy, torch  # SymPy has a filter for its own warnings.

        def state():
            return {
                "numpy": pickle.dumps((np.random.get_state(), np.geterr(), np.get_printoptions())),
                "python": random.getstate(),
                "torch": (torch.get_rng_state().tolist(), torch.get_default_dtype()),
                "warnings": (warnings.filters[:], warnings.showwarning),
                "logging": (logging.root.level, logging.root.handlers[:]),
                "profile": (sys.getprofile(), threading.getprofile()),
                "trace": (sys.gettrace(), threading.gettrace()),
                "errors": (sys.excepthook, threading.excepthook, sys.unraisablehook),
                "signals": [*map(signal.getsignal, signal.valid_signals())],
            }

        def train():
            with torch.autocast("tpu"):
                x = torch.rand(2, 2, device="tpu", requires_grad=True)
                (y := x @ x).sum().backward()
            x.grad.cpu()
            return y.dtype

        (older := ThreadPoolExecutor(1)).submit(int).result()
        before = state()
        import torchtpu
        print(older.submit(train).result(), [k for k, now in state().items() if now != before[k]])
    """
    assert run_python(code, TORCH_TPU_PLATFORM=None) == "torch.bfloat16 []"


def test_our_failure_does_not_break_importing_torch():
    code = "import torch; print(torch.ones(1).item())"
    output, errors = finish(start_python(code, TORCH_TPU_PLATFORM="npu"))
    assert output == "1.0"
    assert "could not register" in errors


def test_an_older_torch_is_refused():
    code = """
        import torch
        torch.__version__ = torch.torch_version.TorchVersion("2.12.1+cpu")
        import torchtpu
    """
    error = error_of_python(code, TORCH_TPU_PLATFORM=None)
    assert "needs torch 2.13 or newer, but found 2.12.1+cpu" in error


def test_the_stand_in_is_announced_once_and_libtpu_is_not_started():
    code = """
        import os, warnings, torch, torchtpu
        warnings.simplefilter("always")
        torch.ones(2, device="tpu").sum().item()
        import jax
        print(torch.tpu.platform(), jax.config.jax_platforms, os.environ["TPU_SKIP_MDS_QUERY"])
        print("libtpu.so" in open("/proc/self/maps").read())
    """
    output, errors = finish(start_python(code, JAX_PLATFORMS=None, CUDA_VISIBLE_DEVICES=""))
    assert output.split() == ["cpu", "cpu", "1", "False"]
    assert errors.count("not running on a TPU") == 1


def test_without_a_chip_libtpu_is_told_to_skip_the_metadata_server(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    keep_libtpu_off_the_network()
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"


def test_a_chip_that_fails_to_start_is_an_error(with_chip):
    code = with_chip + "import torch; assert torch.tpu.platform() == 'tpu'; torch.ones(1).to('tpu')"
    errors = finish(start_python(code, JAX_PLATFORMS="cpu"), succeeds=False)[1]
    assert "could not start on platform 'tpu'" in errors or "libtpu is missing" in errors
    assert "not running on a TPU" not in errors


def test_chips_with_no_device_file_are_an_error_at_first_use(with_chip, tmp_path):
    (tmp_path / "0000:00:04.0" / "iommu_group").symlink_to("../../kernel/iommu_groups/0")
    code = with_chip + f"c._DEVICE_FILES = c.Path({str(tmp_path)!r})\n"
    code += "import torch; print(torch.ones(1).item()); print(torch.ones(1).to('tpu').item())"
    refused, asked = (start_python(code, TORCH_TPU_PLATFORM=name) for name in (None, "cpu"))
    output, errors = finish(refused, succeeds=False)
    assert output == "1.0"
    assert "none has a device file" in errors and "TORCH_TPU_PLATFORM=cpu" in errors
    assert finish(asked)[0].split() == ["1.0", "1.0"]


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("permissions", [0o777, 0o1777, 0o770])
def test_the_core_is_not_kept_where_others_can_write(permissions, is_built, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_BUILD_DIR", str(tmp_path))
    if is_built:
        loader.library_path().touch(0o755)
    tmp_path.chmod(permissions)
    with pytest.raises(RuntimeError, match=r"other users can write.*TORCH_TPU_BUILD_DIR"):
        loader.build()


def test_a_core_that_others_can_change_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_BUILD_DIR", str(tmp_path))
    (library := loader.library_path()).touch(0o755)
    assert loader.build() == library
    library.chmod(0o757)
    with pytest.raises(RuntimeError, match=r"other users can write to .*\.so"):
        loader.build()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TORCH_TPU_PLATFORM", "npu", "one of tpu, cuda, cpu"),
        ("TORCH_TPU_PLATFORM", "tpu", "no TPU chip"),
        ("TORCH_TPU_MODE", "lazy", "one of debug, strict, fused"),
        ("TORCH_TPU_HOST_FALLBACK", "never", "one of warn, error"),
    ],
)
def test_a_bad_variable_is_named_with_its_remedy(variable, value, message):
    error = error_of_python("import torch, torchtpu; torch.ones(1).to('tpu')", **{variable: value})
    assert variable in error
    assert message in error


def test_another_backend_is_refused():
    code = "import torch; torch.utils.rename_privateuse1_backend('npu'); import torchtpu"
    assert "Another PrivateUse1 backend, 'npu'" in error_of_python(code)


def test_a_late_import_is_refused_and_leaves_torch_working():
    code = """
        import torch
        x = torch.ones(1, requires_grad=True)
        x.sum().backward()
        try:
            import torchtpu
        except RuntimeError as error:
            print(error)
        x.sum().backward()
        print(x.grad.item(), hasattr(torch, "tpu"))
    """
    message, after = run_python(code).splitlines()
    assert "Import torchtpu earlier" in message
    assert after == "2.0 False"


def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    code = """
        import os, torch, torchtpu
        x = torch.ones(3, device="tpu")
        if os.fork() == 0:
            torch.manual_seed(0)
            for use in (x.cpu, x.neg, torch.tpu.synchronize, lambda: torch.ones(1, device="tpu")):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(x.sum().item())
    """
    output, errors = finish(start_python(code))
    assert output.split() == ["True"] * 4 + ["3.0"]
    assert "JAX" not in errors
