"""The first-use build, and installs into a new environment."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import error_of_python, finish, run_python, start_python

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TRAINING_LOOP = """
    import torch, torchtpu
    model = torch.nn.Linear(2, 1).to("tpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.ones(2).to("tpu")).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(losses[-1] < losses[0], torchtpu.__file__)
"""


def torchtpu_command(*arguments, **variables):
    command = [Path(sys.executable).with_name("torchtpu"), *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_build_survives_being_killed_and_started_four_times_at_once(tmp_path):
    folder = {"TORCH_TPU_BUILD_DIR": str(tmp_path / "a folder")}
    doomed = subprocess.Popen(
        [sys.executable, "-c", "import torchtpu"],
        env=os.environ | folder,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert "building the C++ core" in doomed.stderr.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        doomed.wait(5)
    os.killpg(doomed.pid, signal.SIGKILL)
    doomed.communicate()

    code = "import torch, torchtpu; print(torch.tpu.device_count())"
    results = [finish(process) for process in [start_python(code, **folder) for _ in range(4)]]
    assert [output for output, _ in results] == ["1"] * 4
    assert sum("building the C++ core" in errors for _, errors in results) == 1
    built = torchtpu_command("build", CXX="no-such-compiler", **folder)
    assert Path(built.stdout.strip()).is_file()


def test_a_missing_compiler_is_named(tmp_path):
    variables = {"TORCH_TPU_BUILD_DIR": str(tmp_path), "CXX": "no-such-compiler"}
    assert "apt install g++" in error_of_python("import torchtpu", **variables)
    refused = torchtpu_command("build", **variables)
    assert refused.returncode == 2
    assert refused.stderr.startswith("torchtpu: error: torchtpu needs a C++ compiler")


@pytest.mark.parametrize("source", ["wheel", "built wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    variables = {}
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (target,) = tmp_path.glob("torchtpu-*-py3-none-any.whl")
    elif source == "built wheel":
        core = {"_TORCH_TPU_BUILT_CORE": torchtpu_command("build").stdout.strip()}
        command = [*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT]
        subprocess.run(command, env=os.environ | core, check=True)
        (target,) = tmp_path.glob("torchtpu-*-linux_*.whl")
        variables = {"TORCH_TPU_BUILD_DIR": tmp_path / "empty", "CXX": "no-such-compiler"}
    else:
        target = f"git+{ROOT.as_uri()}"
    venv.create(environment := tmp_path / "venv")
    python = environment / "bin" / "python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", target], check=True)
    # Borrow the dependencies, which are gigabytes. The editable install does not come along.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    output = run_python(TRAINING_LOOP, python=python, cwd=tmp_path, PYTHONPATH=None, **variables)
    assert output == f"True {packages / 'torchtpu' / '__init__.py'}"
    if variables:
        other_torch = "import torch; torch.version.git_version = 'another'; import torchtpu"
        error = error_of_python(
            other_torch, python=python, cwd=tmp_path, PYTHONPATH=None, **variables
        )
        assert "needs a C++ compiler" in error
