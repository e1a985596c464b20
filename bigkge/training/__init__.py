"""The schedule, negatives, losses, optimiser and the one training loop."""
