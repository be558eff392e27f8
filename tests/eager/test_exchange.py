"""Tensors that go to JAX, come from it, or go to another process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import torchtpu
from tests.helpers import assert_same, run_python
from torchtpu.device import startup

VIEWS = [torch.clone, torch.t, lambda x: x[1:, None, ::2], lambda x: x[1, 2], lambda x: x[:0]]


def refuse(*_):
    raise AssertionError("it went through the host")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.float64])
@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_goes_to_jax_and_back_on_the_device(view, dtype, mode):
    x = (torch.arange(12).view(3, 4) + 2**40 * (dtype.itemsize == 8)).to(dtype)
    ours = torch.tpu.mark_dynamic(x.to("tpu"), 0)
    with startup.replaced_hooks(upload=refuse, download=refuse):
        array = torchtpu.to_jax(view(ours))
        back = torchtpu.from_jax(array)
    assert (array.shape, array.dtype.name) == (view(x).shape, str(dtype).removeprefix("torch."))
    assert np.asarray(array).tolist() == view(x).tolist()
    assert_same(back, view(x), rtol=0, atol=0)


def test_neither_side_changes_or_frees_what_the_other_holds(mode):
    x, theirs = torch.ones(300).to("tpu"), jnp.ones(300)
    array, tensor, kept = torchtpu.to_jax(x), torchtpu.from_jax(theirs), torchtpu.from_jax(theirs)
    for each in (x, tensor):
        assert each.add_(1).sum() == 600
    assert array.sum() == theirs.sum() == 300
    for each in (theirs, torchtpu.to_jax(kept)):
        jax.jit(jnp.negative, donate_argnums=0)(each).block_until_ready()
    assert kept.sum() == 300


def test_what_cannot_cross_is_refused():
    with pytest.raises(TypeError, match="Tensor on cpu"):
        torchtpu.to_jax(torch.ones(1))
    with pytest.raises(TypeError, match="got ndarray"):
        torchtpu.from_jax(np.ones(1))
    with pytest.raises(TypeError, match="no dtype like int4"):
        torchtpu.from_jax(jnp.ones(2, jnp.int4))
    with pytest.raises(IndexError):
        torchtpu.to_jax(torch.ones(2).to("tpu")[torch.tensor([5]).to("tpu")])
    x = torch.ones(1).to("tpu")
    step = torch.tpu.capture(lambda: float(torchtpu.to_jax(x.add_(1))[0]))
    with pytest.warns(UserWarning, match="needs the host for giving a tensor to JAX"):
        assert [step() for _ in range(5)] == [2, 3, 4, 5, 6]


def test_a_tensor_on_a_queue_arrives_as_a_copy(tmp_path):
    (script := tmp_path / "queued.py").write_text("""
import torch, torchtpu

def double(asked, answers):
    x, weight = asked.get()
    answers.put((x.mul_(2), x.device.type, type(weight).__name__, weight.requires_grad))

if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    queues, x = (context.Queue(), context.Queue()), torch.arange(6.0).to("tpu")
    (child := context.Process(target=double, args=queues)).start()
    queues[0].put((x[1::2], torch.nn.Parameter(x)))
    child.join()
    doubled, *rest = queues[1].get(timeout=60)
    print(doubled.tolist(), x[1].item(), *rest)
""")
    output = run_python(f"import runpy; runpy.run_path({str(script)!r}, None, '__main__')")
    assert output == "[2.0, 6.0, 10.0] 1.0 tpu Parameter True"


@pytest.mark.parametrize("view", VIEWS)
def test_dlpack_gives_other_libraries_a_copy(view, mode):
    x = torch.arange(12.0).view(3, 4)
    ours = view(x.to("tpu"))
    with startup.replaced_hooks(download=refuse):
        array = jnp.from_dlpack(ours)
    on_host = np.from_dlpack(ours, device="cpu")
    ours.add_(1).sum().item()
    assert array.tolist() == on_host.tolist() == view(x).tolist()
    assert_same(torch.from_dlpack(array, device="tpu"), view(x))


def test_dlpack_shares_within_pytorch_and_says_what_it_cannot_do(monkeypatch):
    x = torch.zeros(300).to("tpu")
    for exported in (x, torch.to_dlpack(x)):
        torch.from_dlpack(exported).add_(1)
    assert x.sum() == 600
    with pytest.raises(BufferError, match="only be exported as a copy"):
        x.__dlpack__(copy=False)
    monkeypatch.setattr("torchtpu.integrations.dlpack.platform", lambda: "tpu")
    with pytest.raises(BufferError, match="to_jax"):
        jnp.from_dlpack(x)
