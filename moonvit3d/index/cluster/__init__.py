"""Encodes files on a Dask cluster. Workers read the files and the model; only the calling process writes the index."""
