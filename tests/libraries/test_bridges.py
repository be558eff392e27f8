"""What each bridge makes work, and that its library still needs it."""

import json
import os
import subprocess
import sys

import lightning
import lightning_fabric
import pytest
import safetensors.torch
import sentence_transformers
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.distributed.ranks.launcher import ROOT
from tests.helpers import assert_same, on_both, run_python, to
from tests.libraries.regression import Regression
from tests.libraries.tiny import language_model, sequences
from torchtpu.integrations import on_import

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["tpu", "tpu:0", torch.device("tpu")])
def test_safetensors_loads_onto_the_device(device, tmp_path):
    saved = {"weight": torch.randn(3, 4), "count": torch.arange(5)}
    safetensors.torch.save_file(saved, path := tmp_path / "file", {"note": "é"})
    loaded = safetensors.torch.load_file(path, device)
    with safetensors.safe_open(path, framework="pt", device=device) as file:
        rows, metadata = file.get_slice("weight")[1:], file.metadata()
    assert {tensor.device.type for tensor in (rows, *loaded.values())} == {"tpu"}
    assert_same([loaded, rows], [saved, saved["weight"][1:]])
    assert metadata == {"note": "é"}
    assert safetensors.torch.load_file(path)["count"].is_cpu


def test_sentence_transformers_choose_the_device():
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    assert model.device.type == "tpu"


@pytest.mark.parametrize("cache", ["offloaded", "offloaded_static"])
def test_an_offloaded_cache(cache):
    original, model = on_both(language_model())
    options = {"max_new_tokens": 3, "return_dict_in_generate": True}
    result = model.generate(sequences(2).to("tpu"), cache_implementation=cache, **options)
    assert_same(result.sequences, original.generate(sequences(2), **options).sequences)
    assert all(layer.keys.is_cpu for layer in result.past_key_values.layers)


def test_a_static_cache_compiles_once_for_a_bucket():
    original, model = on_both(language_model())
    frames = []
    for length in (17, 21, 26):
        prompt, counters = sequences(1, length), torch._dynamo.utils.counters
        tokens = model.generate(prompt.to("tpu"), max_new_tokens=3, cache_implementation="static")
        assert_same(tokens, original.generate(prompt, max_new_tokens=3))
        frames.append(counters["stats"]["unique_graphs"])
    assert frames[0] == frames[-1] > 0


class OwnAccelerator(CPUAccelerator):
    def setup_device(self, device):
        torch.tpu.set_device(device)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("accelerator", ["tpu", "auto", "own"])
def test_lightning(accelerator, precision):
    original, model = on_both(Regression())
    loader = torch.utils.data.DataLoader(torch.randn(16, 4) / 2, 4)
    options = {"max_epochs": 1, "barebones": True}
    lightning.Trainer(accelerator="cpu", **options).fit(original, loader)
    own = {"strategy": SingleDeviceStrategy("tpu", OwnAccelerator())}
    options |= own if accelerator == "own" else {"accelerator": accelerator}
    lightning.Trainer(precision=precision, **options).fit(model.cpu(), loader)
    dtype = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
    assert model.computed == ("tpu", dtype[precision])
    tolerance = 1e-5 if precision == "32-true" else 1e-2
    assert_same(model.state_dict(), original.state_dict(), rtol=tolerance, atol=tolerance)


def test_lightning_on_two_ranks(tmp_path):
    (script := tmp_path / "fit.py").write_text("""
import lightning, torch, torchtpu
from tests.libraries.regression import Regression
torch.manual_seed(0)
data, model, alone = torch.randn(8, 4), Regression(), Regression()
alone.load_state_dict(model.state_dict())
alone.training_step(data).backward()
trainer = lightning.Trainer(accelerator="tpu", devices=2, max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(data, 4))
torch.testing.assert_close(model.layer.bias.cpu(), alone.layer.bias - 0.1 * alone.layer.bias.grad)
print(f"rank {trainer.global_rank} of {trainer.world_size} on {model.computed[0]};")
""")
    code = f"import subprocess, sys; subprocess.check_call([sys.executable, {str(script)!r}])"
    output = run_python(code, PYTHONPATH=ROOT, GLOO_SOCKET_IFNAME="lo")
    assert all(f"rank {rank} of 2 on tpu;" in output for rank in range(2))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("accelerator", ["tpu", "auto"])
@pytest.mark.parametrize("library", [lightning, lightning_fabric])
def test_fabric(library, accelerator, precision):
    original, model = on_both(torch.nn.Linear(4, 4))
    computed, x = [], torch.randn(8, 4) / 2
    model.register_forward_hook(lambda _, __, y: computed.append((y.device.type, y.dtype)))
    on_device = library.Fabric(accelerator=accelerator, precision=precision)
    for fabric, layer in ((library.Fabric(accelerator="cpu"), original), (on_device, model.cpu())):
        wrapped, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), 0.1))
        fabric.backward(wrapped(fabric.to_device(x)).square().mean())
        optimizer.step()
    dtype = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
    assert computed == [("tpu", dtype[precision])]
    tolerance = 1e-5 if precision == "32-true" else 1e-3
    assert_same(model.state_dict(), original.state_dict(), rtol=0, atol=tolerance)


def test_fabric_on_two_ranks(tmp_path):
    (script := tmp_path / "fit.py").write_text("""
import copy, lightning, torch, torchtpu
fabric = lightning.Fabric(accelerator="tpu", devices=2)
fabric.launch()
torch.manual_seed(0)
data, alone = torch.randn(8, 4), torch.nn.Linear(4, 4)
model = fabric.setup(copy.deepcopy(alone))
alone(data).square().mean().backward()
(rows,) = fabric.setup_dataloaders(torch.utils.data.DataLoader(data, 4))
fabric.backward(model(rows).square().mean())
torch.testing.assert_close(model.weight.grad.cpu(), alone.weight.grad)
fabric.barrier()
print(f"rank {fabric.global_rank} of {fabric.world_size} on {rows.device.type};")
""")
    code = f"import subprocess, sys; subprocess.check_call([sys.executable, {str(script)!r}])"
    output = run_python(code, GLOO_SOCKET_IFNAME="lo")
    assert all(f"rank {rank} of 2 on tpu;" in output for rank in range(2))


def test_data_parallel_leaves_a_module_where_it_is():
    original, model = on_both(torch.nn.Linear(3, 2))
    x = torch.randn(4, 3)
    results = [torch.nn.DataParallel(module)(x) for module in (original, model)]
    assert [result.device.type for result in results] == ["cpu", "tpu"]
    assert_same(results, [original(x)] * 2)


def test_a_program_on_the_cpu_never_starts_the_device(tmp_path):
    code = f"""
        import torch, torchtpu, torch.distributed as dist
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model = torch.nn.DataParallel(model)
        for x in torch.utils.data.DataLoader(torch.ones(4, 2), 2, num_workers=1):
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        dist.barrier(), dist.all_gather_object([None], 1)
        print("started", torch.tpu.is_initialized())
    """
    assert run_python(code, GLOO_SOCKET_IFNAME="lo").endswith("started False")


def test_each_library_still_needs_its_bridge(tmp_path):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.libraries.unbridged", tmp_path],
        env=os.environ | {"TORCH_TPU_INTEGRATIONS": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    faults = json.loads(finished.stdout.splitlines()[-1])
    assert faults == dict.fromkeys(
        {function for _, *functions in on_import._LIBRARIES.values() for function in functions},
        True,
    )


@pytest.mark.parametrize("kind", ["llama", "doge"])
def test_transformers_offers_flex_attention(kind):
    """Doge uses its mask's class whichever attention it has."""
    plain, model = on_both(language_model(kind))
    if kind == "llama":
        model.set_attn_implementation("flex_attention")
        assert model.config._attn_implementation == "flex_attention"
    ids, mask = sequences(2), torch.tensor([[1] * 8, [1] * 6 + [0] * 2])
    with torch.no_grad():
        assert_same(
            model(*to("tpu", (ids, mask))).logits, plain(ids, mask).logits, rtol=1e-4, atol=1e-4
        )
