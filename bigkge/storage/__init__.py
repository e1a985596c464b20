"""HDF5 shards, edge buckets and the commit protocol."""
