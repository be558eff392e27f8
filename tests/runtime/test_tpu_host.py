"""Start-up on a TPU VM, against a mock of its PCI bus, its processes and JAX's client."""

import itertools
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist

from _torchtpu_early import chips as pci
from tests.helpers import listening_at
from torchtpu.cache import disk
from torchtpu.cli.doctor import doctor
from torchtpu.integrations import accelerate, lightning
from torchtpu.runtime import (
    client,
    handshake,
    jax_internals,
    job,
    slices,
    tpu_host,
    transfers,
)
from torchtpu.runtime.platform import chosen_platform
from torchtpu.runtime.slices import Member

V6E = "0x006f"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that adds PCI devices."""
    torch.tpu.init()
    monkeypatch.setattr(pci, "_PCI_DEVICES", bus := tmp_path / "pci")
    monkeypatch.setattr(pci, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(tpu_host, "_PROCESSES", tmp_path / "proc")
    monkeypatch.setattr(client, "platform", lambda: "tpu")

    def add(device, count=1, vendor="0x1ae0"):
        for _ in range(count):
            (folder := bus / f"0000:00:{len([*bus.glob('*')]):02x}.0").mkdir(parents=True)
            (folder / "vendor").write_text(vendor + "\n")
            (folder / "device").write_text(device + "\n")

    (library := tmp_path / "libtpu.so").touch()
    with mock.patch.dict(os.environ, TPU_LIBRARY_PATH=str(library)):
        yield add


def start(local_devices):
    with mock.patch.object(jax, "local_devices", local_devices):
        return client.device.__wrapped__()


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("0x005e", "v4"), ("0x0062", "v5p"), ("0x0063", "v5e"), (V6E, "v6e")),
        *(("0x0076", "v7x"), ("0x0083", "8i"), ("0x007c", "8t")),
    ],
)
def test_chips_are_told_from_other_pci_devices(machine, device, name):
    machine("0x0042")  # Google's network card.
    machine(device, vendor="0x8086")
    machine(device, 4)
    assert pci.find_chips() == [name] * 4


@pytest.mark.parametrize(
    ("variables", "chip"),
    [({}, "0"), ({"TPU_VISIBLE_DEVICES": "2, 3"}, "2"), ({"TPU_VISIBLE_CHIPS": "3"}, "3")],
)
def test_a_process_takes_only_the_first_visible_chip(machine, variables, chip):
    machine(V6E, 4)
    os.environ.update(variables)
    seen = start(lambda backend: [dict(os.environ)])
    assert (seen["TPU_VISIBLE_CHIPS"], seen["TPU_VISIBLE_DEVICES"]) == (chip, chip)
    assert seen["TPU_PROCESS_BOUNDS"] == seen["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"


@pytest.mark.parametrize("value", ["4", "-1", "0;1", "all"])
def test_a_chip_that_is_not_there_is_refused(machine, value):
    machine(V6E, 4)
    os.environ["TPU_VISIBLE_DEVICES"] = value
    with pytest.raises(ValueError, match=r"TPU_VISIBLE_DEVICES is .* 0 to 3"):
        start(mock.Mock())


@pytest.mark.parametrize("taken", [1, 4])
def test_jax_may_start_first_only_if_it_took_one_chip(machine, monkeypatch, taken):
    machine(V6E, 4)
    monkeypatch.setattr(jax_internals, "has_started", lambda platform: platform == "tpu")
    monkeypatch.setattr(jax, "device_count", lambda _: taken)
    if taken == 1:
        assert start(lambda backend: ["the chip"]) == "the chip"
        return
    with pytest.raises(RuntimeError, match=r"JAX started before.*torch\.tpu\.init"):
        start(mock.Mock())


def test_launchers_count_only_the_visible_chips(machine):
    machine(V6E, 4)
    os.environ["TPU_VISIBLE_CHIPS"] = "1,2"
    assert lightning._accelerator_class(object).auto_device_count() == 2
    given = SimpleNamespace(num_processes=None)
    parsed = SimpleNamespace(num_processes=1, cpu=False, tpu=False, multi_gpu=False)
    launch = SimpleNamespace(_validate_launch_command=lambda _: (parsed, None))
    accelerate.launch_several_ranks(launch)
    assert launch._validate_launch_command(given)[0].num_processes == 2


def test_a_missing_libtpu_gives_the_install_command(machine):
    machine(V6E)
    os.environ["TPU_LIBRARY_PATH"] = "/no/libtpu.so"
    with pytest.raises(RuntimeError, match=r'libtpu is missing.*pip install "\.\[tpu\]"'):
        start(mock.Mock())


def test_the_process_that_holds_a_chip_is_named(machine, tmp_path, capsys):
    machine(V6E, 4)
    for process, target in (("4242", "/dev/vfio/0"), ("77", "/dev/vfio/vfio")):
        (folder := tmp_path / "proc" / process / "fd").mkdir(parents=True)
        (folder / "3").symlink_to(target)
        (folder.parent / "comm").write_text("jupyter\n")
    with pytest.raises(
        RuntimeError, match=r"(?s)busy.*process 4242 \(jupyter\) holds /dev/vfio/0\."
    ):
        start(mock.Mock(side_effect=RuntimeError("Device or resource busy")))
    assert doctor() == 1
    output = capsys.readouterr().out
    assert "4 x v6e, each with 31.25 GiB" in output and "process 4242" in output


def test_a_chips_properties_are_the_runtimes(monkeypatch):
    torch.tpu.init()
    chip = SimpleNamespace(
        device_kind="TPU v6 lite", memory_stats=lambda: {"bytes_limit": 31 << 30}
    )
    monkeypatch.setattr("torchtpu.device.properties.platform", lambda: "tpu")
    monkeypatch.setattr(client, "device", lambda: chip)
    monkeypatch.setattr(client, "total_memory", client.total_memory.__wrapped__)
    properties = torch.tpu.get_device_properties()
    assert (properties.name, properties.total_memory) == ("TPU v6e", 31 << 30)
    assert (properties.version.name, properties.hbm_bytes_per_device) == ("V6E", 32 << 30)


def members(hosts, per_host):
    chips = tpu_host.visible_addresses()
    places = itertools.product(range(hosts), range(per_host))
    return [Member(f"192.0.2.{host + 1}", 9000 + n, chips) for host, n in places]


@pytest.mark.parametrize(
    ("device", "hosts", "per_host", "bounds"),
    [
        (V6E, 1, 4, "2,2,1"),
        (V6E, 1, 8, "2,4,1"),
        (V6E, 64, 4, "16,16,1"),
        ("0x0062", 2, 4, "2,2,2"),
        ("0x005e", 1, 2, "1,2,1"),
        ("0x0062", 1, 2, "1,2,1"),
        ("0x0076", 1, 2, "1,1,1,2"),
        ("0x0076", 1, 4, "1,2,1,2"),
        ("0x0076", 1, 8, "2,2,1,2"),
    ],
)
def test_libtpus_variables_follow_from_the_ranks(machine, device, hosts, per_host, bounds):
    machine(device, per_host)
    rank = hosts * per_host - 2
    variables = slices.variables_for(rank, members(hosts, per_host))
    assert variables["TPU_PROCESS_BOUNDS"] == variables["TPU_HOST_BOUNDS"] == bounds
    one = "1,1,1,1" if device == "0x0076" else "1,1,1"
    assert (
        variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] == variables["TPU_CHIPS_PER_HOST_BOUNDS"] == one
    )
    assert variables["SKIP_MEGASCALE_PJRT_CLIENT"] == "true"
    assert variables["TPU_VISIBLE_CHIPS"] == str(per_host - 2)
    own_address = variables["TPU_PROCESS_ADDRESSES"].split(",")[int(variables["CLOUD_TPU_TASK_ID"])]
    assert own_address == f"192.0.2.{hosts}:{variables['TPU_PROCESS_PORT']}"


BARRIER, GRPC = "--xla_tpu_use_enhanced_launch_barrier", "slicebuilder_use_insecure_grpc"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (f"--own {BARRIER}=true", f"--own {BARRIER}=false"),
        (f"--{GRPC} --undefok={GRPC} --own", f"--{GRPC} --undefok={GRPC} --own {BARRIER}=false"),
    ],
)
def test_a_jobs_flags_keep_the_users_and_stay_out_of_the_disk_key(machine, given, expected):
    machine(V6E, 4)
    os.environ["LIBTPU_INIT_ARGS"] = given
    alone, name = disk.installation.__wrapped__(), disk._name("a program")
    os.environ.update(slices.variables_for(0, members(1, 4)))
    assert os.environ["LIBTPU_INIT_ARGS"] == expected
    assert disk.installation.__wrapped__() == alone
    assert alone["LIBTPU_INIT_ARGS"] == "--own"
    in_a_job = disk._name("a program")
    assert in_a_job != name and in_a_job.startswith(disk.toolchain_prefix())


@pytest.fixture
def two_ranks(machine, monkeypatch):
    """Returns a function that joins two threads as ranks, with a mock of libtpu's start."""
    machine(V6E, 4)
    os.environ.pop("LIBTPU_INIT_ARGS", None)
    monkeypatch.setattr(job, "core", mock.Mock())
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.0.9")
    monkeypatch.setattr(job, "os", SimpleNamespace(environ={}))  # Neither sees what the other sets.
    jobs, store = [], dist.HashStore()

    def join(start_chip, addresses=("127.0.0.2", "127.0.0.2"), timeout=60):
        monkeypatch.setattr(job, "_own_address", mock.Mock(side_effect=addresses))
        monkeypatch.setattr(jax, "local_devices", lambda backend: [start_chip(jobs)])
        jobs.extend(job.Job(store, rank, 2, timeout) for rank in range(2))
        with ThreadPoolExecutor(2) as pool:
            return [pool.submit(each.connect, "tpu") for each in jobs]

    return join


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [(["127.0.0.2"] * 2, ["127.0.0.9"] * 2), (["127.0.0.2", "127.0.0.3"],) * 2],
)
def test_a_job_on_chips_opens_no_port_and_stays_authenticated(two_ranks, addresses, expected):
    chip = SimpleNamespace(id=0, client=SimpleNamespace(devices=lambda: [chip]))
    before = listening_at()
    assert [rank.result() for rank in two_ranks(lambda _: chip, addresses)] == [chip] * 2
    assert listening_at() == before
    assert jax._src.distributed.global_state.client is None  # With one, JAX starts Gloo.
    assert GRPC not in job.os.environ["LIBTPU_INIT_ARGS"]
    places = [place.split(":") for place in job.os.environ["TPU_PROCESS_ADDRESSES"].split(",")]
    assert [address for address, _ in places] == expected
    for address, port in places:
        socket.create_server((address, int(port))).close()  # It is free for libtpu.


@pytest.fixture
def hang():
    released = threading.Event()
    yield released.wait
    released.set()


EXPOSURE = f"--{GRPC}=true to LIBTPU_INIT_ARGS .* neither authenticated nor encrypted"


def test_a_handshake_that_hangs_names_the_flag_and_what_it_exposes(two_ranks, hang):
    seen = []
    for rank in two_ranks(lambda jobs: seen.extend(jobs) or hang(), timeout=1):
        with pytest.raises(dist.DistBackendError, match=f"timed out after 1 s.*{EXPOSURE}"):
            rank.result()
    with pytest.raises(dist.DistBackendError, match="failed to start earlier"):
        seen[0].connect("tpu")


def test_a_handshake_does_not_wait_for_the_default_timeout(two_ranks, hang, monkeypatch):
    monkeypatch.setattr(handshake, "_DEFAULT_SECONDS", 0.1)
    os.environ["LIBTPU_INIT_ARGS"] = f"--{GRPC}=true"
    for rank in two_ranks(lambda _: hang(), timeout=dist.default_pg_timeout.total_seconds()):
        assert "timed out after 0.1 s" in str(rank.exception())
        assert GRPC not in str(rank.exception())  # The user has set it already.


def test_a_handshake_ends_with_a_peer(two_ranks, hang):
    both = threading.Barrier(2)

    def leave_and_hang(jobs):
        jobs[both.wait()].leave(is_orderly=False)
        hang()

    ranks = two_ranks(leave_and_hang)
    for rank, peer in zip(ranks, (1, 0), strict=True):
        assert f"rank {peer} has ended" in str(rank.exception())


def test_a_handshake_that_libtpu_gives_up_names_the_flag_too(two_ranks):
    for rank in two_ranks(mock.Mock(side_effect=RuntimeError("DEADLINE_EXCEEDED"))):
        with pytest.raises(RuntimeError, match=f"(?s)DEADLINE_EXCEEDED.*{EXPOSURE}"):
            rank.result()


def test_a_launcher_may_give_each_rank_one_chip(machine):
    machine(V6E, 4)
    chips = tpu_host.visible_addresses()
    ranks = [Member("192.0.2.1", 9000 + n, [chip]) for n, chip in enumerate(reversed(chips))]
    os.environ["TPU_VISIBLE_CHIPS"] = "1"
    assert slices.variables_for(2, ranks)["TPU_VISIBLE_DEVICES"] == "1"
    with pytest.raises(RuntimeError, match="No TPU chip is left for rank 1"):
        slices.variables_for(2, [ranks[2]] * 4)


def test_chips_that_a_container_cannot_open_are_not_counted(machine, tmp_path, monkeypatch, capsys):
    machine(V6E, 4)
    (files := tmp_path / "dev" / "vfio").mkdir(parents=True)
    for group, folder in enumerate(sorted((tmp_path / "pci").iterdir())):
        (folder / "iommu_group").symlink_to(f"../../kernel/iommu_groups/{group}")
    assert pci.find_chips() == []
    monkeypatch.delenv("TORCH_TPU_PLATFORM", raising=False)
    monkeypatch.setattr("torchtpu.cli.doctor.chosen_platform", chosen_platform.__wrapped__)
    assert doctor() == 1
    assert "none has a device file" in capsys.readouterr().out
    (files / "2").touch()
    assert pci.chips_by_address() == {"0000:00:02.0": "v6e"}


@pytest.mark.parametrize(("variable", "started"), [("", "cpu"), ("tpu,cpu", "tpu,cpu")])
def test_the_stand_in_on_a_tpu_vm_starts_libtpu_only_if_asked(variable, started, monkeypatch):
    """JAX is a mock here, with the platforms that importing it sets on such a machine."""
    torch.tpu.init()
    settings = SimpleNamespace(values={"jax_platforms": "tpu,cpu"})
    settings.update = settings.values.__setitem__
    monkeypatch.setattr(
        client, "jax", SimpleNamespace(config=settings, local_devices=mock.MagicMock())
    )
    monkeypatch.setattr(client, "platform", lambda: "cpu")
    monkeypatch.setenv("JAX_PLATFORMS", variable)
    client.device.__wrapped__()
    assert settings.values["jax_platforms"] == started


def test_transfers_to_and_from_a_chip_leave_no_copy_on_the_host(monkeypatch):
    data, buffer = np.arange(4, dtype=np.float32), torch.tpu.init() or jax.numpy.arange(4.0)
    monkeypatch.setattr(transfers, "is_plain_cpu", lambda: False)
    monkeypatch.setattr(jax_internals, "uploader", lambda host, _: lambda: host)
    assert np.shares_memory(transfers.upload(memoryview(data), torch.float32, [4]), data)
    with mock.patch.object(np, "ascontiguousarray", wraps=np.ascontiguousarray) as read:
        assert transfers.download(buffer).tobytes() == data.tobytes()
    (passing,) = read.call_args.args
    assert passing is not buffer
    assert passing.unsafe_buffer_pointer() == buffer.unsafe_buffer_pointer()


def test_ranks_that_make_no_slice_are_refused(machine):
    machine(V6E, 4)
    with pytest.raises(RuntimeError, match="--nproc-per-node 4"):
        slices.variables_for(0, members(1, 8))
    with pytest.raises(RuntimeError, match="12 ranks do not make a v6e slice"):
        slices.variables_for(0, members(3, 4))
    os.environ["TPU_TOPOLOGY"] = "2x6"
    assert slices.variables_for(0, members(3, 4))["TPU_PROCESS_BOUNDS"] == "2,6,1"
