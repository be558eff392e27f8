"""Transformers' architectures, shrunk and with random weights, on `tpu` against the CPU."""
