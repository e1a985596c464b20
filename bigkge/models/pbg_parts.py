"""What the models take from PyTorch-BigGraph, imported without its packaging warning."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    from torchbiggraph.model import COMPARATORS, DYNAMIC_OPERATORS, AbstractComparator, AbstractDynamicOperator

__all__ = ["COMPARATORS", "DYNAMIC_OPERATORS", "AbstractComparator", "AbstractDynamicOperator"]
