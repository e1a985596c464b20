"""Rules from the training graph, and their combination with an embedding."""
