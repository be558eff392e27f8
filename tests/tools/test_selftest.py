"""`torchtpu selftest`."""

import getpass
import subprocess
import sys
from pathlib import Path

import pytest

from torchtpu.cli import selftest
from torchtpu.cli.selftest import checks
from torchtpu.cli.selftest.report import without_private_parts


@pytest.mark.slow
def test_every_check_passes_on_the_stand_in(tmp_path):
    command = [Path(sys.executable).with_name("torchtpu"), "selftest"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    report = (tmp_path / "torchtpu-selftest.txt").read_text()
    assert f"{len(checks.CHECKS)} of {len(checks.CHECKS)} checks passed" in report, report
    assert finished.returncode == 0
    assert sys.prefix not in report and "TFLOP/s" in report


def test_a_wrong_number_fails_its_check(monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", {})
    checks.agrees("a wrong sum")(lambda device: 1.0 + (device == "tpu"))
    with pytest.raises(AssertionError, match="in debug"):
        checks.CHECKS["a wrong sum"].run()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import time; time.sleep(60)", "did not finish in 1 s"),
        ("import os; os.abort()", "status -6"),
        ("raise KeyError('in /home/someone/data')", "KeyError: 'in <path>'"),
    ],
)
def test_a_check_that_hangs_or_crashes_stops_no_other(code, words, monkeypatch, tmp_path):
    start = subprocess.Popen
    monkeypatch.setattr(selftest, "_SECONDS_FOR_EACH", 1)
    monkeypatch.setattr(selftest, "doctor", lambda: 0)
    monkeypatch.setattr(
        subprocess, "Popen", lambda _, **kw: start([sys.executable, "-c", code], **kw)
    )
    assert selftest.selftest(report := tmp_path / "report", "speed of") == 1
    assert report.read_text().count(words) == 3


def test_a_report_has_nothing_of_the_users(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    private = [
        "hf_abcdefgh",
        "swordfish",
        "10.1.2.3",
        "/srv/models",
        str(Path.home()),
        getpass.getuser(),
    ]
    public = ["TORCH_TPU_MODE=fused", "libtpu 0.0.48.1", "3 GB/s", "/dev/vfio/0"]
    text = "{} at {}:80 in '{}' and {}/x by {}\n".format(private[0], *private[2:])
    text = without_private_parts(text + "\n".join(["XLA_FLAGS=--a=1 --b=swordfish", *public]))
    assert [each for each in private + public if each in text] == public
