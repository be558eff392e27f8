"""All that exists only for XLA's CPU client, and the emulation of a chip's numbers."""
