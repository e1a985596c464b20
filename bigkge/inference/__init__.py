"""Ranks, classification, prediction and export, one shard at a time."""
