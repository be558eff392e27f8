"""Ranks that are forked from a real Jupyter kernel."""

import json
import os
import socket
import threading
import time

import psutil
import pytest
from jupyter_client import KernelManager

from tests.distributed.ranks.launcher import ROOT

pytestmark = pytest.mark.slow

DEFINITIONS = """
import os, pathlib, time, accelerate, lightning, torch, torchtpu
import torch.distributed as dist

def report(model, name):
    found = f"{model.weight.device.type} {model.weight.item()}"
    (folder / f"{name} {dist.get_rank()}").write_text(found)

def line():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model

def loss_of(model, name):
    loss = model(torch.full((1,), 1.0 + dist.get_rank(), device="tpu")).sum()
    while name == "endless":
        dist.all_reduce(x := torch.ones(1, device="tpu"))
        (folder / "running").write_text(str(x.item()))
    return loss

def step(model, name):
    loss_of(model, name).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    report(model.module, name)

def accelerated(name):
    step(accelerate.Accelerator().prepare(line()), name)

def forked(rank, name):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    dist.init_process_group("tpu_dist", rank=rank, world_size=2)
    step(torch.nn.parallel.DistributedDataParallel(line().to("tpu")), name)
    dist.destroy_process_group()

class Lit(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.model = name, line()
    def training_step(self, batch):
        return loss_of(self.model, self.name)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)
    def on_train_end(self):
        report(self.model, self.name)

def fit(name):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(accelerator="tpu", devices=2, max_steps=1, **quiet)
    trainer.fit(module := Lit(name), torch.utils.data.DataLoader(torch.ones(2)))
    assert name == "endless" or module.model.weight.item() == -1.5
"""
LAUNCHES = {
    "accelerate": "accelerate.notebook_launcher(accelerated, ({!r},), 2, use_port=port)",
    "lightning": "fit({!r})",
    "fork": "torch.multiprocessing.start_processes(forked, ({!r},), 2, start_method='fork')",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def kernel(tmp_path):
    manager = KernelManager()
    kaggle = {"KAGGLE_KERNEL_RUN_TYPE": "Interactive", "PJRT_DEVICE": "TPU"}
    manager.start_kernel(cwd=tmp_path, env=os.environ | kaggle | {"GLOO_SOCKET_IFNAME": "lo"})
    (client := manager.client()).start_channels()
    client.wait_for_ready(120)

    def run(code):
        """The cell's status, and all that it showed."""
        shown = []
        reply = client.execute_interactive(code, timeout=300, output_hook=shown.append)
        return reply["content"]["status"], " ".join(str(each["content"]) for each in shown)

    run.manager = manager
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("launcher", LAUNCHES)
def test_twice_after_an_interrupt_and_after_using_the_device(launcher, kernel, tmp_path):
    def trains(name):
        status, shown = kernel(LAUNCHES[launcher].format(name))
        assert status == "ok", shown[-4000:]
        assert [(tmp_path / f"{name} {rank}").read_text() for rank in (0, 1)] == ["tpu -1.5"] * 2

    def interrupt():
        deadline = time.monotonic() + 120
        while not (tmp_path / "running").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        kernel.manager.interrupt_kernel()

    assert kernel(f"{DEFINITIONS}\nfolder, port = pathlib.Path(), {free_port()!r}")[0] == "ok"
    trains("first"), trains("second")
    threading.Thread(target=interrupt).start()
    kernel(LAUNCHES[launcher].format("endless"))
    assert (tmp_path / "running").exists()
    trains("third")
    ranks = psutil.Process(kernel.manager.provisioner.pid).children()
    assert not [x for x in ranks if x.status() != "zombie" and "ipykernel" in " ".join(x.cmdline())]
    status, shown = kernel(f"torch.ones(1).to('tpu')\n{LAUNCHES[launcher].format('late')}")
    assert status == "error" and "restart its kernel" in shown


def test_colab_starts_every_rank(kernel, tmp_path):
    colab = """
import sys, unittest.mock
del os.environ["KAGGLE_KERNEL_RUN_TYPE"]
sys.modules["google.colab"] = unittest.mock.Mock()
type(get_ipython()).__repr__ = lambda _: "<google.colab._shell.Shell>"
"""
    setup = f"{DEFINITIONS}{colab}folder, port = pathlib.Path(), {free_port()!r}\n"
    status, shown = kernel(setup + LAUNCHES["accelerate"].format("colab"))
    assert status == "ok", shown[-4000:]
    assert [(tmp_path / f"colab {rank}").read_text() for rank in (0, 1)] == ["tpu -1.5"] * 2


def test_the_example(kernel):
    cells = json.loads((ROOT / "examples" / "notebook.ipynb").read_text())["cells"]
    results = [kernel("".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
    assert all(status == "ok" for status, _ in results), results
    assert "classes: [1, 0]" in results[-1][1]
