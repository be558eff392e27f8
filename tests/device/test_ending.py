"""How a process ends: with its unread errors told, and whatever its other threads are doing."""

import sys

import pytest

from tests.helpers import finish, start_python

START = """
import atexit, sys, threading, time, torch, torchtpu
def look_up(row):
    return torch.ones(3).to("tpu")[torch.tensor([row]).to("tpu")]
"""


@pytest.mark.parametrize(
    ("mode", "ending", "status"),
    [("fused", "", 1), pytest.param("strict", "sys.exit(3)", 3, marks=pytest.mark.slow)],
)
def test_an_error_that_nothing_has_read_fails_the_script(mode, ending, status):
    code = f"{START}atexit.register(print, 'tidied up')\nlook_up(99)\n{ending}"
    process = start_python(code, TORCH_TPU_MODE=mode)
    output, errors = finish(process, succeeds=False)
    assert (process.returncode, output) == (status, "tidied up")
    assert "the script ended before it read this error" in errors
    assert "index out of range" in errors


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3),
    reason="this Python starts no thread once the main one has ended",
)
def test_threads_may_outlive_the_main_one():
    code = """
model = torch.nn.Linear(4, 4)
def spin(work):
    while True:
        work()
def train():
    time.sleep(0.2)
    model.to("tpu")
    with torch.tpu.set_eager_mode("fused"):
        for _ in range(3):
            (look_up(1) * 2 + 1).item()
        torch.tpu.wait_for_compiles()
        torch.tpu.reset_stats()
        print((look_up(1) * 2 + 1).item(), torch.tpu.stats().launches)
    look_up(99)  # While another thread reads, this could be raised at once.
    sizes = iter(range(1, 10**6))
    for work in (
        lambda: model(torch.ones(4, device="tpu")).sum().backward(),
        lambda: torch.ones(next(sizes), device="tpu").cumsum(0).cpu(),
    ):
        threading.Thread(target=spin, args=[work], daemon=True).start()
    time.sleep(1)
threading.Thread(target=train).start()
"""
    output, errors = finish(start_python(START + code))
    assert output == "3.0 1", errors
    assert "a thread ended before it read this error" in errors
    assert "Traceback" not in errors
