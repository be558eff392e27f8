"""The core's contract with Python."""
