"""`torchtpu cache warm`, `export` and `import`."""

import json
import struct
import zipfile

import pytest

from tests.helpers import run_python
from tests.tools.test_commands import torchtpu
from torchtpu.cache import archives

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch
model = torch.nn.Linear(int(sys.argv[1]), 3).to("tpu")
torch.tpu.set_eager_mode("fused")
for _ in range(3):
    model(torch.ones(5, model.in_features).to("tpu")).relu().sum().item()
print("compiles:", torch.tpu.stats().compiles)
"""


def cache(folder, *arguments):
    finished = torchtpu("cache", *arguments, TORCH_TPU_CACHE_DIR=str(folder))
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    (folder / "train.py").write_text(SCRIPT)
    assert "compiles: 0" not in cache(folder / "cache", "warm", folder / "train.py", 7)
    cache(folder / "cache", "export", folder / "my prögrams")
    return folder / "my prögrams"


def test_a_new_machine_compiles_nothing(exported, tmp_path):
    assert "Added" in cache(tmp_path, "import", exported)
    assert "compiles: 0" in cache(tmp_path, "warm", exported.with_name("train.py"), 7)


def test_the_common_ops_serve_any_script(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch\n"
        "loss = torch.tensor(3.0).to('tpu') / 4\n"
        "ids = torch.tpu.mark_dynamic(torch.ones(1, 50).long().to('tpu'), 1)\n"
        "print((ids == 5).any().item(), loss.isnan().item(), torch.tpu.stats().compiles)"
    )
    cache(tmp_path, "warm")
    assert cache(tmp_path, "warm", script).startswith("False False 0\n")


def rewritten(change):
    def write(source, target):
        with zipfile.ZipFile(source) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(members.pop("manifest.json"))
        change(members, manifest)
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in {**members, "manifest.json": json.dumps(manifest)}.items():
                archive.writestr(name, data)

    return write


def renamed(name):
    return rewritten(lambda members, _: members.update({name: members.popitem()[1]}))


def made_with(**toolchain):
    return rewritten(lambda _, manifest: manifest["toolchain"].update(toolchain))


def with_last_member(change):
    return rewritten(lambda members, _: members.update({(k := [*members][-1]): change(members[k])}))


def deeply_nested(_, target):
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("manifest.json", "[" * 100_000)


def edited(change):
    return lambda source, target: target.write_bytes(change(source.read_bytes()))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (edited(lambda data: b""), "damaged"),
        (edited(lambda data: data[: len(data) // 2]), "damaged"),
        (edited(lambda data: data[:200] + bytes(50) + data[250:]), "damaged"),
        (with_last_member(lambda data: data[:-1]), "damaged.*checksum"),
        (rewritten(lambda members, _: members.popitem()), r"damaged.*\d+ of \d+ programs"),
        (rewritten(lambda _, manifest: manifest.clear()), "damaged"),
        (rewritten(lambda _, manifest: manifest.update(format=2)), "format version 2"),
        (made_with(hardware="TPU v5 lite"), "another chip .'TPU v5 lite'"),
        (edited(lambda data: data[:-6] + b"\xff\xff\xff\x7f" + data[-2:]), "damaged"),
        (deeply_nested, "damaged"),
        (made_with(XLA_FLAGS="--other"), "another value of XLA_FLAGS"),
        (made_with(jax="0.1"), "another version of jax"),
        (made_with(torchtpu="0"), "another version of torchtpu"),
        (with_last_member(lambda data: bytes(9 << 20)), "too large.*TORCH_TPU_CACHE_MAX_MB"),
        (renamed("../outside.program"), "outside the cache"),
        (renamed("/abc.program"), "outside the cache"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(
    make, words, exported, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_TPU_CACHE_MAX_MB", "8")
    (archives.files.made_folder() / "abc.program").write_bytes(b"mine")
    make(exported, bad := tmp_path / "bad.zip")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(RuntimeError, match=f"bad.zip was not imported.*{words}"):
        archives.import_from(bad)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def understated(path, method, members):
    """The last member unpacks to 512 MB, and declares 100 bytes."""
    *others, (last, _) = members.items()
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in others:
            archive.writestr(name, data)
        with archive.open(last, "w") as member:
            for _ in range(512):
                member.write(bytes(1 << 20))
        archive.getinfo(last).file_size = 100


def test_a_file_that_would_unpack_to_far_more_is_refused_in_little_memory(exported, tmp_path):
    with zipfile.ZipFile(exported) as archive:
        members = {name: archive.read(name) for name in reversed(archive.namelist())}
    understated(tmp_path / "bzip2.zip", zipfile.ZIP_BZIP2, {"manifest.json": b""})
    understated(tmp_path / "deflate.zip", zipfile.ZIP_DEFLATED, members)
    with (tmp_path / "index.zip").open("wb") as file:
        file.seek(size := 1 << 30)
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size, 0, 0))
    code = """
        import pathlib, resource
        from torchtpu.cache import archives
        from torchtpu.cache import disk
        disk.toolchain()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds + 10,) * 2)
        for path in sorted(pathlib.Path().glob("*.zip")):
            try:
                archives.import_from(path)
            except RuntimeError as error:
                print(error)
    """
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        for number in range(160_000):
            archive.writestr(f"{number:x}", b"")
    refusals = run_python(code, cwd=tmp_path, TORCH_TPU_CACHE_DIR=tmp_path / "cache").splitlines()
    reasons = ("another method", "Bad CRC", "index takes more than 8 MB", "no item named")
    for refusal, reason in zip(refusals, reasons, strict=True):
        assert reason in refusal


def test_an_empty_cache_is_not_exported(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "cache"))
    (earlier := tmp_path / "programs.zip").write_text("an earlier export")
    with pytest.raises(RuntimeError, match="cache warm"):
        archives.export_to(earlier)
    assert earlier.read_text() == "an earlier export"
