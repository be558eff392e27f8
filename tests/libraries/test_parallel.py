import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.ranks.launcher import ROOT
from tests.libraries.tiny import language_model, losses_of, trainer_for

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def torchrun(*arguments, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    options = {"capture_output": True, "text": True, "timeout": 900}
    return subprocess.run([*TORCHRUN, *map(str, arguments)], env=environment, cwd=ROOT, **options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    losses = losses_of(trainer_for(language_model(), folder, use_cpu=True))
    return folder, torchrun("-m", "tests.libraries.parallel", folder, *losses).stderr


@pytest.mark.parametrize(
    "name", ["ddp", "fsdp2", "accelerates_fsdp2", "qwen3", "qwen3_moe", "qwen_image", "minimax_h3"]
)
def test_two_ranks_match_one_process(name, job):
    folder, errors = job
    assert len([*folder.glob(f"{name} passed on *")]) == 2, errors[-5000:]


def test_ranks_that_accelerate_would_leave_independent_are_refused(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torchtpu, accelerate; accelerate.Accelerator()"
    )
    finished = torchrun(script, TORCH_TPU_INTEGRATIONS="0")
    assert finished.returncode != 0
    assert "ACCELERATE_TORCH_DEVICE=tpu" in finished.stderr


ACCELERATED = """
import torch, torchtpu, accelerate
{before}
accelerator = accelerate.Accelerator()
model = accelerator.prepare(torch.nn.Linear(1, 1))
accelerator.backward(model(torch.full((1,), 1.0 + accelerator.process_index, device="tpu")))
grad = model.module.weight.grad
print(f"{{accelerator.num_processes}} ranks on {{grad.device.type}}: {{grad.item()}};")
"""


def test_accelerates_launcher_starts_the_ranks(tmp_path):
    (script := tmp_path / "train.py").write_text(ACCELERATED.format(before=""))
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = "--num_processes=2", f"--main_process_port={server.getsockname()[1]}"
    command = [Path(sys.executable).with_name("accelerate"), "launch", *options, script]
    variables = {"TORCH_TPU_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, env=os.environ | variables, text=True, timeout=600)
    assert output.count("2 ranks on tpu: 1.5;") == 2


def test_accelerates_path_for_several_cpus_still_serves(tmp_path):
    before = 'torch.distributed.init_process_group("cpu:gloo,tpu:tpu_dist")\n'
    before += "accelerate.PartialState(cpu=True)"
    (script := tmp_path / "train.py").write_text(ACCELERATED.format(before=before))
    finished = torchrun(script, ACCELERATE_TORCH_DEVICE="tpu")
    assert finished.stdout.count("2 ranks on tpu: 1.5;") == 2, finished.stderr[-3000:]
