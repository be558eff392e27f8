"""The PJRT client, the compiler, transfers, events, jobs and hosts."""
