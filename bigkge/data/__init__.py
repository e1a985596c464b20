"""Users' files to parquet datasets, the generator, and tables back to files."""
