"""Start-up on a TPU VM, against a mock of its PCI bus, its processes and JAX's client."""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
import torch

import _torchtpu_boot
from torchtpu.cli.doctor import doctor
from torchtpu.device import selection
from torchtpu.runtime import client, slices, tpu_host
from torchtpu.runtime.slices import Member

V6E = "0x006f"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that adds PCI devices."""
    monkeypatch.setattr(_torchtpu_boot, "_PCI_DEVICES", bus := tmp_path / "pci")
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
    [("0x005e", "v4"), ("0x0062", "v5p"), ("0x0063", "v5e"), (V6E, "v6e"), ("0x0076", "v7x")],
)
def test_chips_are_told_from_other_pci_devices(machine, device, name):
    machine("0x0042")  # Google's network card.
    machine(device, vendor="0x8086")
    machine(device, 4)
    assert _torchtpu_boot.find_chips() == [name] * 4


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
    monkeypatch.setattr(selection, "platform", lambda: "tpu")
    monkeypatch.setattr(client, "device", lambda: chip)
    monkeypatch.setattr(client, "total_memory", client.total_memory.__wrapped__)
    properties = torch.tpu.get_device_properties()
    assert (properties.name, properties.total_memory) == ("TPU v6 lite", 31 << 30)


def members(hosts, per_host):
    return [Member(f"192.0.2.{h + 1}", 9000 + n) for h in range(hosts) for n in range(per_host)]


@pytest.mark.parametrize(
    ("device", "hosts", "per_host", "bounds"),
    [
        (V6E, 1, 4, "2,2,1"),
        (V6E, 1, 8, "2,4,1"),
        (V6E, 64, 4, "16,16,1"),
        ("0x0062", 2, 4, "2,2,2"),
        ("0x0076", 1, 8, "2,2,1,2"),
    ],
)
def test_libtpus_variables_follow_from_the_ranks(machine, device, hosts, per_host, bounds):
    machine(device, per_host)
    os.environ["LIBTPU_INIT_ARGS"] = "--own"
    rank = hosts * per_host - 2
    variables = slices.variables_for(rank, members(hosts, per_host))
    assert variables["TPU_PROCESS_BOUNDS"] == bounds
    assert variables["TPU_VISIBLE_CHIPS"] == str(per_host - 2)
    own_address = variables["TPU_PROCESS_ADDRESSES"].split(",")[int(variables["CLOUD_TPU_TASK_ID"])]
    assert own_address == f"192.0.2.{hosts}:{variables['TPU_PROCESS_PORT']}"
    assert variables["LIBTPU_INIT_ARGS"] == "--own --xla_tpu_use_enhanced_launch_barrier=false"


def test_ranks_that_make_no_slice_are_refused(machine):
    machine(V6E, 4)
    with pytest.raises(RuntimeError, match="--nproc-per-node 4"):
        slices.variables_for(0, members(1, 8))
    with pytest.raises(RuntimeError, match="12 ranks do not make a v6e slice"):
        slices.variables_for(0, members(3, 4))
    os.environ["TPU_TOPOLOGY"] = "2x6"
    assert slices.variables_for(0, members(3, 4))["TPU_PROCESS_BOUNDS"] == "2,6,1"
