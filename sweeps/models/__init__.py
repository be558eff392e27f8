"""Transformers' architectures, shrunk and with random weights, on `tpu` against the CPU."""

from pathlib import Path

LOG = Path("build/models/outcomes.jsonl")
