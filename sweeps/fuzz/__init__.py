"""Random programs of views, writes and gradients, and loops with a bad index, against the CPU."""

from sweeps.fuzz.running import cases

__all__ = ["cases"]
