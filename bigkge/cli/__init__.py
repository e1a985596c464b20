"""The `bigkge` command."""

from bigkge.cli.entry import main, train_script

__all__ = ["main", "train_script"]
