"""The `hurdlemix` command. Nothing here imports pandas until a command runs."""

from hurdlemix.cli.app import main

__all__ = ["main"]
