"""The index on disk: Parquet parts that describe themselves. Renaming a finished part into place is the only commit."""
