"""Reads from file headers what Pillow and PyAV do not expose, or fail on. Faulty metadata is skipped, never raised."""
