"""Runs our operators under PyTorch-BigGraph's own trainer, and exports runs in its format.

Importing this registers the operators and comparators with PyTorch-BigGraph.
"""

from bigkge.pbg import safeguards
from bigkge.pbg.building import make_model
from bigkge.pbg.exporting import export

safeguards.install()

__all__ = ["export", "make_model"]
