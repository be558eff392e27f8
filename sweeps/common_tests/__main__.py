"""python -m sweeps.common_tests: run the suite on the CPU and on `tpu`, and compare the two."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from sweeps.common_tests.report import pass_rate

FOLDER = Path("build/models/common_tests").resolve()
# The mixin imports these, and the source distribution leaves them out.
_MISSING = {
    "exporters/test_export.py": "ExportTesterMixin",
    "generation/test_utils.py": "GenerationTesterMixin",
}


def fetch_tests():
    release = importlib.metadata.version("transformers")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
    download += ["--no-binary=transformers", f"--dest={FOLDER}", f"transformers=={release}"]
    subprocess.run(download, check=True)
    shutil.unpack_archive(FOLDER / f"transformers-{release}.tar.gz", FOLDER, filter="data")
    tests = shutil.copytree(
        FOLDER / f"transformers-{release}" / "tests", FOLDER / "tests", dirs_exist_ok=True
    )
    for path, name in _MISSING.items():
        (tests / path).parent.mkdir(exist_ok=True)
        (tests / path).write_text(f"class {name}: pass\n")
    (tests / "__init__.py").touch()
    return shutil.copy(Path(__file__).with_name("suite.py"), tests)


def main():
    suite = fetch_tests()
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
        subprocess.run([*command, suite, *sys.argv[1:]], cwd=FOLDER, env=os.environ | variables)
    print(pass_rate(FOLDER))


if __name__ == "__main__":
    main()
