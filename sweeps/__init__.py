"""Runs PyTorch's own test databases on `tpu`, against the CPU."""

import os

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
