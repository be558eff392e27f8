import errno
import itertools
import os
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import threading
import warnings

import jax
import pytest
import torch

from tests.helpers import finish, forget_programs_in_memory, run_python, start_python
from tests.tools.test_installation import torchtpu_command
from torchtpu.cache import disk, files
from torchtpu.native import turns
from torchtpu.runtime import notices

UNSEEN_LENGTHS = itertools.count(11001)
TRAINING = """
    import torch, torchtpu
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.ones(2, 4).to("tpu")).square().mean()
        loss.backward()
        optimizer.step()
    print(f"{loss.item():.4f}", torch.tpu.stats().compiles, torch.tpu.stats().disk_hits)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(notices, "_given", {"stand-in"})
    return tmp_path / "cache" / "programs"


@pytest.fixture
def run():
    """Runs an op as a new process would, and returns the compiles and the disk hits."""
    x = torch.ones(next(UNSEEN_LENGTHS)).to("tpu")

    def run_afresh():
        forget_programs_in_memory()
        torch.tpu.reset_stats()
        assert (x * 3).cpu()[-1] == 3
        return torch.tpu.stats().compiles, torch.tpu.stats().disk_hits

    return run_afresh


def test_processes_write_at_once_and_later_ones_compile_nothing_in_any_mode(folder):
    writers = [start_python(TRAINING, TORCH_TPU_MODE="fused") for _ in range(2)]
    (loss,) = {finish(writer)[0].split()[0] for writer in writers}
    for mode in ("fused", "debug"):
        again, compiles, disk_hits = run_python(TRAINING, TORCH_TPU_MODE=mode).split()
        assert (again, compiles) == (loss, "0")
        assert int(disk_hits) > 0


def test_programs_that_came_from_jaxs_own_cache_do_not_poison_ours(folder, tmp_path):
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    first = run_python(TRAINING, TORCH_TPU_CACHE_MAX_MB=0, **theirs)
    run_python(TRAINING, **theirs)
    assert run_python(TRAINING).split()[0] == first.split()[0]


def test_the_cache_is_private(folder, run):
    assert [run(), run()] == [(1, 0), (0, 1)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert run() == (1, 0)


@pytest.mark.parametrize(
    "ingredient",
    ["torchtpu", "torch", "jax", "runtime", "hardware", "XLA_FLAGS", "LIBTPU_INIT_ARGS"],
)
def test_a_new_version_of_anything_gets_no_stale_program(ingredient, folder, run, monkeypatch):
    run()
    assert ingredient in disk.toolchain()
    monkeypatch.setitem(disk.installation(), ingredient, "newer")
    assert run() == (1, 0)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_entry_is_recompiled_and_replaced(damage, folder, run):
    run()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(), run()] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_costs_one_warning(code, folder, run, monkeypatch):
    def refuse(**_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(tempfile, "NamedTemporaryFile", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [run(), run()] == [(1, 0), (1, 0)]
    assert ["TORCH_TPU_CACHE_DIR" in str(warning.message) for warning in caught] == [True]


def test_the_size_is_bounded_and_recent_entries_stay(folder, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_MAX_MB", "1")
    for index in range(40):
        files.write(f"{index:048x}", bytes(60_000))
        os.utime(folder / f"{index:048x}.program", (index, index))
        assert files.read("0" * 48) is not None
    assert sum(entry.nbytes for entry in files.entries()) <= 2**20
    assert [files.read(f"{index:048x}") is None for index in (1, 39)] == [True, False]


def test_the_command_shows_and_clears_only_programs(folder, run):
    run()
    names = ("programs/notes.txt", "programs/x.program", "plans/x.plan", "plans/cafe.plan")
    for name in names:
        (folder.parent / name).write_text("mine")
    (folder / f"{'0' * 48}.program.x_1.partial").write_text("from a killed process")
    assert "programs: 1" in torchtpu_command("cache", "info").stdout
    assert "Removed 1 programs" in torchtpu_command("cache", "clear").stdout
    assert {*folder.parent.glob("*/*")} == {folder.parent / name for name in names}


def test_an_entry_that_others_can_change_is_not_loaded(folder, run):
    run()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    with pytest.warns(UserWarning, match="other users can write"):
        assert [run(), run()] == [(1, 0), (0, 1)]


def test_a_job_waits_for_one_that_compiles_but_not_once_that_is_suspended(folder, monkeypatch):
    code = """
        import sys
        from torchtpu.cache import files
        with files.locked("entry"):
            print(flush=True)
            sys.stdin.read()
    """
    monkeypatch.setattr(turns, "_SECONDS_OF_SILENCE", 1.0)

    def take_turn():
        with files.locked("entry"):
            has_turn.set()

    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline()
            has_turn = threading.Event()
            threading.Thread(target=take_turn).start()
            assert not has_turn.wait(2)
            holder.send_signal(signal.SIGSTOP)
            assert has_turn.wait(30)
        finally:
            holder.send_signal(signal.SIGCONT)
    assert holder.returncode == 0


def test_programs_compiled_with_other_jax_options_are_kept_apart(folder, run):
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        assert [run(), run()] == [(1, 0), (0, 1)]
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
    assert run() == (1, 0)


def test_a_tilde_names_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", "~/x")
    run()
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert any((tmp_path / "home" / "x" / "programs").iterdir())


def test_damaged_plans_are_made_again_and_cleared_with_the_programs(folder):
    first = run_python(TRAINING).split()
    plans = list(folder.with_name("plans").iterdir())
    for plan in plans:
        plan.write_bytes(plan.read_bytes()[:-3])
    assert run_python(TRAINING).split()[:2] == [first[0], "0"]
    torchtpu_command("cache", "clear")
    assert plans and not any(plan.exists() for plan in plans)
