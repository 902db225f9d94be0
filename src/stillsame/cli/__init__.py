"""The `stillsame` command."""

from stillsame.cli.entry import main

__all__ = ["main"]
