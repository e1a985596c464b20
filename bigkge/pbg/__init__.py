"""Runs our operators under PyTorch-BigGraph's own trainer, and exports runs in its format."""
