"""Everything that uses Ray: workers, the ParamE pool and sweeps."""
