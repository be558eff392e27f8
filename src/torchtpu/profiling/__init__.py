"""Profiles for `torch.profiler` and XProf. Both take the device's times from XLA's tracer."""
