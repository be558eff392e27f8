"""What the C++ recorder asks of Python: plans, executables and the host fallback."""
