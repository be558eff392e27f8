"""PyTorch's caches keep `tpu` graphs, and never give a stale one."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.helpers import assert_same, run_python
from torchtpu.cache import disk


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def hits_in(function, length=20, **options):
    """Compiles it anew, and compares it with the CPU."""
    torch.compiler.reset()
    counters.clear()
    compiled, x = torch.compile(function, **options), torch.randn(2, 3, length, 4)
    results = []
    for run, given in ((compiled, x.to("tpu")), (function, x)):
        y = run(given.requires_grad_())
        results += [[y, *(torch.autograd.grad(y.sum(), given, retain_graph=True) for _ in "ab")]]
    assert_same(*results, rtol=1e-4, atol=1e-4)
    return counters["aot_autograd"]["autograd_cache_hit"]


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)[:, :, 1:].sin()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_is_traced_once(dynamic):
    lengths = 20, 20, 25
    assert [hits_in(attend, n, dynamic=dynamic) for n in lengths] == [0, 1, dynamic]


def test_an_edit_a_setting_or_another_version_is_traced_again(monkeypatch):
    assert [hits_in(lambda x, factor=factor: attend(x) * factor) for factor in (2, 3)] == [0, 0]
    hits_in(attend)
    with sdpa_kernel(SDPBackend.MATH):
        assert hits_in(attend) == 0
    monkeypatch.setitem(disk.installation(), "torchtpu", "another")
    assert hits_in(attend) == 0


def test_an_edit_of_a_custom_ops_gradient_is_seen():
    for factor in (2.0, 3.0):

        @torch.library.custom_op("saving::scaled", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        scaled.register_fake(torch.empty_like)
        scaled.register_autograd(lambda _, grad, factor=factor: grad * factor)
        assert hits_in(lambda x: torch.ops.saving.scaled(x).sin()) == 0


def test_cache_artifacts_fill_an_empty_cache():
    hits_in(attend)
    artifacts, _ = torch.compiler.save_cache_artifacts()
    shutil.rmtree(cache_dir())
    torch.compiler.load_cache_artifacts(artifacts)
    assert hits_in(attend) == 1


def test_a_function_compiled_ahead_of_time(tmp_path, monkeypatch):
    x, path = torch.randn(2, 3, 20, 4), tmp_path / "attend.pt"
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(attend, fullgraph=True).aot_compile(((x.to("tpu"),), {}))
        compiled.save_compiled_function(str(path))
        torch.compiler.reset()
        with torch.compiler.set_stance("fail_on_recompile"), path.open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
            assert_same(loaded(x.to("tpu")), attend(x), rtol=1e-4, atol=1e-4)
        monkeypatch.setitem(disk.installation(), "torchtpu", "another")
        with path.open("rb") as file, pytest.raises(RuntimeError, match="Compile it again"):
            torch.compiler.load_compiled_function(file)


@pytest.mark.slow
def test_the_precompile_cache_skips_dynamo(tmp_path):
    (tmp_path / "served.py").write_text("def function(x):\n    return x.sin().sum(1)\n")
    code = f"""
        import sys, torch, torchtpu
        sys.path.insert(0, {str(tmp_path)!r})
        from served import function
        torch._dynamo.config.caching_precompile = True
        compiled = torch.compile(function)
        with torch.compiler.set_stance(STANCE):
            x = torch.randn(3, 4)
            torch.testing.assert_close(compiled(x.to("tpu")).cpu(), function(x))
        torch.compiler.save_cache_artifacts()
        print("ran")
    """
    for stance in ("default", "fail_on_recompile"):
        assert "ran" in run_python(code.replace("STANCE", repr(stance)))
