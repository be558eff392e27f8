"""python -m benchmarks.loading: the peak memory of loading a model, over its weights."""

import ctypes
import itertools
import subprocess
import sys
import threading
import time

import psutil
import torch
from transformers import AutoModelForCausalLM

import torchtpu  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def own_memory():
    """Leaves out the pages of mapped files, such as the checkpoint, which the system can drop."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(device_map, dtype):
    def load(**options):
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **options)

    # Imports and start-up are not the subject.
    load(device_map="meta", use_kernels=False), torch.ones(1).to("tpu")
    ctypes.CDLL(None).malloc_trim(0)
    samples = [own_memory()]

    def sample():
        while True:
            samples.append(own_memory())
            time.sleep(0.001)

    threading.Thread(target=sample, daemon=True).start()
    model = load().to("tpu") if device_map == "none" else load(device_map=device_map)
    torch.tpu.synchronize()
    ratio = (max(own_memory(), *samples) - samples[0]) / model.get_memory_footprint()
    print(f"device_map {device_map}, {dtype}: {ratio:.2f} times the weights")


if sys.argv[1:]:
    measure(*sys.argv[1:])
else:
    for case in itertools.product(("tpu", "auto", "none"), ("bfloat16", "float32")):
        subprocess.run([sys.executable, "-m", "benchmarks.loading", *case], check=True)
