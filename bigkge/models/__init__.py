"""Scoring functions: one file a model."""
