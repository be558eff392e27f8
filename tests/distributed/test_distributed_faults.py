"""Ranks that die or stall, and launchers: `torchrun` on one host and on two."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

from tests.distributed.ranks import survival
from tests.distributed.ranks.launcher import ROOT, outputs_of, start_ranks
from tests.helpers import assert_same

pytestmark = pytest.mark.slow

TIMEOUT = 8
# Far below the default timeout, and far above what a busy machine adds.
PATIENCE = 120


def has_namespaces():
    probe = ["unshare", "--net", "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    return all(map(shutil.which, probe[:3:2])) and not subprocess.run(probe, check=False).returncode


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)", "raise KeyError"])
def test_a_rank_that_dies_ends_the_other(tmp_path, fault, victim):
    code = f"""
        import os, signal
        dist.all_reduce(x := torch.ones(1).to("tpu")); x.item()
        if rank == {victim}: {fault}
        dist.all_reduce(x); x.item()
    """
    outputs = outputs_of(start_ranks(2, code, tmp_path, timeout=1800), PATIENCE)
    assert outputs[victim][0] != 0
    assert outputs[1 - victim][0] == 1 and "DistBackendError" in outputs[1 - victim][2]


@pytest.mark.parametrize("meanwhile", ["x.item()", "time.sleep(600)"])
def test_a_rank_that_stalls_ends_the_other_at_the_timeout(tmp_path, meanwhile):
    code = f"""
        import time
        group = dist.new_group([0, 1], datetime.timedelta(seconds={TIMEOUT}))
        if rank: time.sleep(600)
        dist.all_reduce(x := torch.ones(1).to("tpu"), group=group)
        {meanwhile}
    """
    first, second = start_ranks(2, code, tmp_path)
    try:
        ((status, _, errors),) = outputs_of([first], PATIENCE)
    finally:
        second.kill()
    assert status == 1
    assert (
        f"all_reduce (SUM) of float32[1] in group 1 with ranks [0, 1] timed out after {TIMEOUT}"
        in errors
    )


def test_sigterm_ends_a_rank_that_waits_for_a_collective(tmp_path):
    code = """
        import time
        if rank: time.sleep(600)
        dist.all_reduce(x := torch.ones(1).to("tpu"))
        (folder / "waiting").touch()
        x.item()
    """
    first, second = start_ranks(2, code, tmp_path)
    while not (tmp_path / "waiting").exists() and first.poll() is None:
        time.sleep(0.1)
    first.terminate()
    status = outputs_of([first], PATIENCE)[0][0]
    second.kill()
    assert status == -signal.SIGTERM


def test_a_mismatch_that_nothing_reads_fails_the_exit(tmp_path):
    outputs = outputs_of(
        start_ranks(2, "dist.all_reduce(torch.ones(2 + rank).to('tpu'))", tmp_path)
    )
    assert all(status for status, *_ in outputs)
    assert any("ranks disagree" in errors for *_, errors in outputs)


def test_every_rank_outlives_the_last_one_at_work(tmp_path):
    code = """
        import os, pathlib, time
        ids = [None] * 2
        dist.all_gather_object(ids, os.getpid())
        if rank == 0:
            time.sleep(3)
            state = pathlib.Path(f"/proc/{ids[1]}/stat").read_text().rpartition(") ")[2][0]
            assert state != "Z", "rank 1 has ended"
    """
    outputs = outputs_of(start_ranks(2, code, tmp_path))
    assert [status for status, *_ in outputs] == [0, 0], outputs


def torchrun(*arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def on_one_host(*arguments, status=0):
    """torchrun's store listens on every interface, so where we may, it gets none but loopback."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    launcher = torchrun(*options, *arguments, prefix=isolated if has_namespaces() else ())
    ((actual, output, errors),) = outputs_of([launcher])
    assert actual == status, errors
    return output


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "pipeline"])
def test_an_example_learns(name):
    lines = on_one_host(f"examples/{name}.py").splitlines()
    first, *_, last = (float(line.split()[-1]) for line in lines if line.startswith("step"))
    assert last < first / 2


RESUMES = """
import os, pathlib, subprocess, sys, torch, torchtpu, torch.distributed as dist
total = torch.zeros((), device=f"tpu:{os.environ['LOCAL_RANK']}")  # Before the process group.
dist.init_process_group("tpu_dist", device_id=total.device)
subprocess.check_call([sys.executable, "-c", "import torch, torchtpu; torch.tpu.init()"])
saved = pathlib.Path(sys.argv[1])
start, total = torch.load(saved, map_location="tpu") if saved.exists() else (0, total)
for step in range(start, 4):
    if step == 2 and start == 0 and dist.get_rank() == 1:
        os.abort()
    dist.all_reduce(x := torch.ones((), device="tpu") * step)
    total += x
    if dist.get_rank() == 0:
        torch.save((step + 1, total.cpu()), saved)
    dist.barrier()
print(f"from {start} to {total.item()} on {total.device};", flush=True)
"""


def test_torchrun_restarts_a_job_from_its_checkpoint(tmp_path):
    (script := tmp_path / "resumes.py").write_text(RESUMES)
    output = on_one_host("--max-restarts=1", script, tmp_path / "state.pt")
    assert all(f"from 2 to 12.0 on tpu:{rank};" in output for rank in range(2))


SURVIVES = """
import signal, sys, torch, torchtpu, torch.distributed as dist
sys.path.insert(0, '')
from tests.distributed.ranks.survival import *
signal.signal(signal.SIGTERM, lambda *_: None)
dist.init_process_group("tpu_dist")
model = DistributedDataParallel(new_model())
optimizer, rank = new_optimizer(model), dist.get_rank()
try:
    for step in range(STEPS):
        if step == LAST_GOOD_STEP:
            dist.barrier()
            if rank == 0:
                die()
        optimizer.zero_grad()
        backward(model, step, rank, 2).item()
        optimizer.step()
except dist.DistBackendError:
    torch.save(state_of(model, optimizer), sys.argv[1])
"""


def test_under_torchrun_a_survivor_with_a_handler_saves(tmp_path):
    (script := tmp_path / "survives.py").write_text(SURVIVES)
    on_one_host(script, tmp_path / "state.pt", status=1)
    saved = torch.load(tmp_path / "state.pt", map_location="cpu")
    assert_same(saved, survival.state_on_the_cpu(survival.LAST_GOOD_STEP))


@pytest.mark.skipif(not has_namespaces(), reason="it needs the privilege to make namespaces")
def test_two_hosts():
    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    hosts = [f"torchtpu-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            ip("netns", "add", host)
            cleanup.callback(ip, "netns", "delete", host)
        ip(
            "-n",
            hosts[0],
            *["link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns"],
            hosts[1],
        )
        for number, host in enumerate(hosts):
            ip("-n", host, "address", "add", f"192.0.2.{number + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", host, "link", "set", link, "up")
        options = "--nnodes=2", "--master-addr=192.0.2.1", "examples/ddp.py"
        outputs = outputs_of(
            [
                torchrun(f"--node-rank={number}", *options, prefix=["ip", "netns", "exec", host])
                for number, host in enumerate(hosts)
            ]
        )
    assert [status for status, *_ in outputs] == [0, 0], outputs
    assert "2 ranks" in outputs[0][1]


def test_ranks_that_wait_in_different_groups_are_told(tmp_path):
    code = """
        pair, x = dist.new_group([0, 1]), torch.ones(1).to("tpu")
        if rank == 1:
            dist.all_reduce(x, group=pair)
        else:
            torch.tpu.distributed.spmd_safe(dist.all_reduce)(x)
        x.item()
    """
    outputs = outputs_of(start_ranks(3, code, tmp_path, timeout=1800), PATIENCE)
    assert all(status for status, *_ in outputs)
    sides = "rank 0 made a program with all_reduce .* but rank 1 made all_reduce .* ranks .0, 1."
    assert any(re.search(sides, errors) for *_, errors in outputs)
