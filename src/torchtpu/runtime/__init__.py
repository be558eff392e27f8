"""The PJRT client, compilation and its caches, transfers and statistics."""
