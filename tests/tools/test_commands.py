"""`torchtpu check` and `doctor`."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from torchtpu.preflight.report import Report

pytestmark = pytest.mark.slow

TROUBLED = """\
import sys, torch, torch.nn.functional as F
from helper import seed
print("arguments:", sys.argv[1:])
model = torch.nn.Linear(256, 256).to("tpu")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1000):
    x = torch.ones(1, 512, 256).to("tpu")
    heads = model(x).view(1, 512, 4, 64).transpose(1, 2)  # matmul_precision
    y = F.scaled_dot_product_attention(heads, heads, heads)  # mxu_waste
    y.mean().backward()
    kth = torch.ones(3, 10 + step).to("tpu").kthvalue(2)  # recompile
    padded = torch.ones(5, 10 + step).to("tpu").exp().cos()
    middle = torch.tpu.mark_dynamic(torch.ones(2, 7).to("tpu"), 1).median(1)  # exact_shape
    wide = x[0, 0].double()  # float64
    torch.linalg.eigvals(x[0, :2, :2])  # host_fallback
    print(y.max().item())  # host_read
    optimizer.step()
"""
CLEAN = """\
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(n, n + 256) for n in (256, 512, 768)))
model.to("tpu", torch.bfloat16)
for step in range(5):
    y = model(torch.ones(256, 256).to("tpu", torch.bfloat16))
[weight.cpu() for weight in model.state_dict().values()]
"""


def torchtpu(*arguments, **variables):
    command = [Path(sys.executable).with_name("torchtpu"), *map(str, arguments)]
    environment = os.environ | {"TORCH_TPU_HOST_FALLBACK": "warn"} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture
def check(tmp_path):
    def run(source, *options, arguments=(), **variables):
        (script := tmp_path / "my scrïpt.py").write_text(textwrap.dedent(source))
        finished = torchtpu("check", "--json", *options, script, *arguments, **variables)
        assert json.loads(finished.stdout)["would_fail"] == bool(finished.returncode)
        return Report.from_json(finished.stdout), finished.stderr

    return run


@pytest.mark.parametrize("mode", ["strict", "fused"])
def test_each_finding_has_the_users_line_and_a_remedy(check, tmp_path, mode):
    (tmp_path / "helper.py").write_text("import torch\ndef seed():\n    torch.cuda.manual_seed(0)")
    report, output = check(TROUBLED, "--steps", 4, arguments=["--json", "x"], TORCH_TPU_MODE=mode)
    found = {(f.kind, Path(f.file).name, f.line): f for f in report.findings}
    lines = enumerate(TROUBLED.splitlines(), 1)
    marked = {(text.split("# ")[1], "my scrïpt.py", n) for n, text in lines if "# " in text}
    assert set(found) == marked | {
        ("cuda_only", "helper.py", 3),
        ("matmul_precision", "my scrïpt.py", 9),
    }
    assert all(finding.remedy in str(report) for finding in report.findings)
    assert "4 times. Last, dimension 1 of 'self' is 13, not 12" in str(report)
    assert "median is compiled for each size" in str(report)
    assert "attention pads a width of 64" in str(report)
    assert (report.steps, report.stopped_at_limit, report.would_fail) == (4, True, False)
    assert "arguments: ['--json', 'x']" in output
    assert "torchtpu check: steps" in output


def test_a_clean_script_has_no_findings(check):
    report, _ = check(CLEAN)
    assert (report.findings, report.steps, report.stopped_at_limit) == ([], 5, False)
    assert 3 << 20 < report.peak_bytes < 8 << 20


def test_a_captured_step_is_counted_and_its_findings_have_its_lines(check):
    source = """
        import torch
        weight = torch.ones(256, 256).to("tpu")
        @torch.tpu.capture
        def step(x):
            return (x @ weight).sum()
        while True:
            step(torch.ones(256, 256).to("tpu"))
    """
    report, _ = check(source, "--steps", 6)
    assert [(f.kind, f.line) for f in report.findings] == [("matmul_precision", 6)]
    assert (report.steps, report.stopped_at_limit, report.would_fail) == (6, True, False)


def test_a_number_that_changes_is_found_on_padded_shapes_and_buckets_are_not(check):
    source = """
        import torch; rows = torch.tpu.mark_dynamic(torch.ones(9, 60).to("tpu"), 0)
        for step in range(100):
            x = torch.tpu.mark_dynamic(torch.ones(9 << step, 40).to("tpu"), 0).exp()
            y = torch.avg_pool1d(rows, step + 1, 1)
            x.cpu(), y.cpu()
    """
    report, _ = check(source, "--steps", 8)
    assert [(f.kind, f.line) for f in report.findings] == [("recompile", 5), ("host_read", 6)]
    assert "'kernel_size[1]' is 8, not 7" in report.findings[0].message


@pytest.mark.parametrize(
    ("body", "given", "words"),
    [("x * next(counter)", "1", "count"), ("x * number", "next(counter)", "is not a tensor")],
)
def test_a_captured_step_that_never_replays_is_found_and_counted(check, body, given, words):
    report, _ = check(f"""\
        import itertools, torch
        counter = itertools.count()
        step = torch.tpu.capture(lambda x, number: {body})
        while True:
            y = step(torch.ones(3).to("tpu"), {given})
    """)
    assert [(f.kind, f.line) for f in report.findings] == [("no_replay", 5)]
    assert words in report.findings[0].message
    assert (report.steps, report.stopped_at_limit) == (20, True)


def test_without_libtpu_a_report_says_what_it_could_not_see(check):
    source = """
        import torch, torchtpu.pallas as tp
        square = tp.custom_jax_kernel(lambda x: x @ x)
        square(torch.eye(256).to("tpu").long())
    """
    report, _ = check(source, TPU_LIBRARY_PATH="/no/libtpu.so")
    assert [(f.kind, f.line) for f in report.findings] == [("refused", 4)]
    assert "no int64 dot_general" in report.findings[0].message
    assert report.level == "lowered"
    assert all(words in str(report) for words in ("Programs lowered", "VMEM", "temporaries"))


def test_a_script_that_needs_more_than_the_chip_has_fails(check):
    source = """
        import torch
        x = torch.ones(1 << 28, device="tpu")
        pending = [x[: 1 << 27].neg() for _ in range(2)]
    """
    # The chip is made small so that the test needs little memory.
    small = "from torchtpu.runtime.chips import CHIPS; import gc"
    shrink = "[setattr(o, 'chip', o.chip._replace(hbm_bytes=3 << 29)) for o in gc.get_objects() "
    shrink += "if type(o).__name__ == 'Ledger']"
    report, _ = check(f"{small}; {shrink}" + textwrap.dedent(source))
    assert [(f.kind, f.line) for f in report.findings] == [("out_of_memory", 4)]
    assert (report.peak_bytes >> 29, report.would_fail) == (4, True)


@pytest.mark.parametrize(
    ("body", "words"),
    [("raise ValueError('no such type')", "no such type"), ("os.abort()", "ended")],
)
def test_a_refusal_or_an_abort_of_the_compiler_fails_the_check(check, body, words):
    report, _ = check(f"""\
        import os, torch; from torchtpu.runtime import lowered, offline
        def refuse(*_): {body}
        offline.compile_function = lowered.lower = refuse
        torch.ones(3).to("tpu").exp()
    """)
    assert [(f.kind, f.line) for f in report.findings] == [("refused", 4)]
    assert words in report.findings[0].message
    assert report.would_fail


def test_a_cuda_script_fails_at_its_line_with_what_to_use(check):
    report, _ = check("import torch\ntorch.ones(3).cuda()\nimport flash_attn")
    found = [(f.kind, f.line) for f in report.findings]
    assert found == [("script_error", 2), ("cuda_only", 2), ("cuda_only", 3)]
    assert "scaled_dot_product_attention" in report.findings[2].remedy


def test_a_script_that_stays_on_the_cpu_is_told_so(check):
    assert [f.kind for f in check("import sys; sys.exit(0)")[0].findings] == ["unused_device"]


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--chip", "v9", __file__], {}, "v5e, v5p, v6e, v7x"),
        (["missing.py"], {}, "no script at missing.py"),
    ],
)
def test_bad_input_to_check_is_named(arguments, variables, words):
    finished = torchtpu("check", *arguments, **variables)
    assert finished.returncode == 2
    assert words in finished.stderr


def test_doctor_shows_the_set_up_and_every_problem(tmp_path):
    healthy = torchtpu("doctor")
    assert healthy.returncode == 0
    assert all(w in healthy.stdout for w in ("jax 0.", "stand-in", "chips:", "core:", "programs"))
    (tmp_path / "file").touch()
    sick = torchtpu(
        "doctor",
        CXX="no-such-compiler",
        TORCH_TPU_BUILD_DIR=str(tmp_path),
        TORCH_TPU_CACHE_DIR=str(tmp_path / "file"),
        TORCH_TPU_MODE="lazy",
        TORCH_TPU_PLATFORM="tpu",
    )
    assert (sick.returncode, sick.stdout.count("problem:")) == (1, 4)
