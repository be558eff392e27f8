"""Starts ranks as plain processes. They meet through a file, and listen on loopback only."""

import datetime
import importlib
import json
import socket
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from tests.helpers import start_python

ROOT = Path(__file__).parents[3]
MODES = ("debug", "strict", "fused")


def start_ranks(size, code, folder, backend="tpu_dist", timeout=120, is_store_served=False):
    """`code` sees `rank`, `size` and `folder`, with the process group in place."""
    rest = size, str(folder), backend, timeout, is_store_served
    return [
        start_python(
            f"from tests.distributed.ranks.launcher import *\n"
            f"rank, size, folder = join({rank}, *{rest})\n"
            f"exec(__import__('textwrap').dedent({code!r}))",
            cwd=ROOT,
            OMP_NUM_THREADS=1,
            GLOO_SOCKET_IFNAME="lo",
        )
        for rank in range(size)
    ]


def join(rank, size, folder, backend, timeout, is_store_served):
    import torchtpu  # noqa: F401

    warnings.filterwarnings("ignore", "The tpu device is not running|barrier")
    store = dist.FileStore(f"{folder}/store", size)
    if is_store_served:
        store = served_by_rank_0(store, rank)
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    return rank, size, Path(folder)


def served_by_rank_0(files, rank):
    """As with `env://`, but on loopback."""
    if rank:
        return dist.TCPStore("127.0.0.1", int(files.get("port")))
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": server.detach()}
    store = dist.TCPStore("127.0.0.1", port, **options)
    files.set("port", str(port))
    return store


def outputs_of(ranks, timeout=900):
    """Each rank's exit status, standard output and standard error."""
    try:
        streams = [rank.communicate(timeout=timeout) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [(rank.returncode, *texts) for rank, texts in zip(ranks, streams, strict=True)]


def scenarios_of(module):
    """The names of a module's scenarios, each with the modes that it runs in."""
    functions = vars(importlib.import_module(f"tests.distributed.ranks.{module}")).items()
    return [f"{name}-{mode}" for name, f in functions for mode in getattr(f, "modes", ())]


def scenario(*modes):
    def mark(function):
        function.modes = modes or MODES
        return function

    return mark


def run_scenarios(module, names, rank, size, folder):
    failures = {}
    for name in names:
        function, mode = name.split("-")
        torch.manual_seed(0)
        try:
            with torch.tpu.set_eager_mode(mode):
                getattr(sys.modules[f"tests.distributed.ranks.{module}"], function)(
                    rank, size, folder
                )
                torch.tpu.synchronize()
            failures[name] = ""
        except Exception:
            failures[name] = f"Rank {rank}: {traceback.format_exc()}"
        (folder / f"{rank}.json").write_text(json.dumps(failures))
        if failures[name]:
            raise SystemExit(1)  # The ranks may be out of step now.
    dist.destroy_process_group()


def failures_of(module, size, names=None, **options):
    """Run scenarios in one job, since starting it takes longer than most of them."""
    names = names or scenarios_of(module)
    code = f"import {__package__}.{module}; run_scenarios({module!r}, {names}, rank, size, folder)"
    with tempfile.TemporaryDirectory() as scratch:
        outputs = outputs_of(start_ranks(size, code, scratch, **options))
        found = [json.loads(path.read_text()) for path in Path(scratch).glob("*.json")]
    failures = {name: "".join(of_rank.get(name, "") for of_rank in found) for name in names}
    for name in names:
        if sum(name in of_rank for of_rank in found) < size or any(s for s, *_ in outputs):
            failures[name] = failures[name] or f"The job failed: {outputs[0][2][-2000:]}"
    return failures
