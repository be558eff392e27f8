"""Runs one measurement apart from all others."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
_SECONDS_ALLOWED = 300


def run(
    module, *arguments, python=sys.executable, cache=None, timeout=_SECONDS_ALLOWED, **variables
):
    """Each measurement has a process of its own, and empty caches unless it is given one."""
    print(module, *arguments, end=": ", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        caches = dict.fromkeys(("TORCH_TPU_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), cache or scratch)
        try:
            finished = subprocess.run(
                [python, "-m", f"benchmarks.{module}", *map(str, arguments)],
                env=os.environ | caches | {"PJRT_DEVICE": "CPU"} | variables,
                cwd=ROOT,
                capture_output=True,
                text=True,
                timeout=timeout,
                check=True,
            )
        except subprocess.SubprocessError as error:
            print("failed:", *str(error.stderr or error).strip().splitlines()[-1:], flush=True)
            return None
    result = json.loads(finished.stdout.splitlines()[-1])
    print(f"{result['step'] * 1e3:.2f} ms" if module == "measure" else result, flush=True)
    return result
