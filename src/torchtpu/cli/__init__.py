"""The `torchtpu` command."""

from torchtpu.cli.commands import main

__all__ = ["main"]
