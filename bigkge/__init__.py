"""Knowledge-graph embeddings for graphs too large for one machine."""
