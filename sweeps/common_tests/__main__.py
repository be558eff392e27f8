"""python -m sweeps.common_tests CHECKOUT [pytest's options]: compare the CPU with `tpu`."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from sweeps.common_tests.report import pass_rate

FOLDER = Path("build/models/common_tests").resolve()


def tests_in(checkout):
    tests = Path(checkout).expanduser() / "tests"
    if checkout and (tests / "test_modeling_common.py").is_file():
        return tests
    problem = f"{tests} has no test_modeling_common.py." if checkout else "No checkout was given."
    sys.exit(
        f"{problem} Run `make sweep-common-tests TRANSFORMERS=PATH`, with the path of a checkout "
        f"of Transformers {importlib.metadata.version('transformers')}."
    )


def suite_among(tests):
    """Puts it into a copy, so that the checkout stays as it is."""
    copy = FOLDER / "tests"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(tests, copy)
    (copy / "__init__.py").touch()
    return shutil.copy(Path(__file__).with_name("suite.py"), copy)


def main(checkout="", *options):
    suite = suite_among(tests_in(checkout))
    for device in ("cpu", "tpu"):
        variables = {"TRANSFORMERS_TEST_DEVICE": device}
        if device == "tpu":
            variables["TORCH_TPU_PLATFORM"] = os.environ.get("TORCH_TPU_PLATFORM", "cpu")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--numprocesses=auto"]
        command += [
            f"--config-file={os.devnull}",
            f"--rootdir={FOLDER}",
            f"--junitxml={device}.xml",
        ]
        subprocess.run([*command, suite, *options], cwd=FOLDER, env=os.environ | variables)
    print(pass_rate(FOLDER))


if __name__ == "__main__":
    main(*sys.argv[1:])
