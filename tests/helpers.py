import copy
import ipaddress
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch.utils._pytree import tree_map_only

from torchtpu.native import core
from torchtpu.programs import tiers
from torchtpu.programs.kept import Kept


def to(device, tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), tree)


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(to("cpu", actual), to("cpu", expected), equal_nan=True, **tolerances)


def assert_matches_cpu(function, *inputs, **tolerances):
    assert_same(function(*to("tpu", inputs)), function(*to("cpu", inputs)), **tolerances)


def on_both(module):
    return module, copy.deepcopy(module).to("tpu")


def warm_up(step, times=4):
    """Run a loop's body until its fused programs are in place, then zero the statistics."""
    for _ in range(times):
        step()
        torch.tpu.wait_for_compiles()
    torch.tpu.reset_stats()


def compiles_of(function, *args):
    """How many programs the call needed that this process did not have."""
    before = torch.tpu.stats()
    function(*args)
    torch.tpu.wait_for_compiles()
    after = torch.tpu.stats()
    return after.compiles + after.disk_hits - before.compiles - before.disk_hits


def bounds(tensor):
    return list(core().buffer_type(tensor).bounds)


def forget_programs_in_memory():
    tiers._sightings.clear()
    tiers._kept = Kept()
    core().forget_executables()


def overlap(run):
    """Two threads call `run(pause)`. Both reach their pause, and the first to do so ends first."""
    arrived, may_end = threading.Semaphore(0), [threading.Event(), threading.Event()]
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for event in may_end:
            calls.append(pool.submit(run, lambda event=event: (arrived.release(), event.wait(60))))
            assert arrived.acquire(timeout=60)
        for event, call in zip(may_end, calls, strict=True):
            event.set()
            call.result()


def listening_at():
    """The address of each of this process's listening TCP sockets."""
    sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    addresses = [ipaddress.ip_address(each.laddr.ip) for each in sockets]
    return sorted(str(getattr(address, "ipv4_mapped", None) or address) for address in addresses)


def start_python(code, python=sys.executable, cwd=None, **variables):
    """Run `code` in a new process. A variable that is None is unset."""
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    command = [python, "-c", textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, cwd=cwd, text=True, **pipes)


def finish(process, succeeds=True):
    """The process's standard output and error."""
    output, errors = process.communicate(timeout=600)
    assert (process.returncode == 0) == succeeds, errors
    return output.strip(), errors


def run_python(code, **options):
    return finish(start_python(code, **options))[0]


def error_of_python(code, **options):
    return finish(start_python(code, **options), succeeds=False)[1].strip().splitlines()[-1]
