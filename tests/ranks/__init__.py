"""Programs that run on each rank of a job, for `tests/test_distributed*.py`."""
