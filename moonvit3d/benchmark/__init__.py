"""Frame-count scaling on the user's own hardware. It is what `moonvit3d benchmark` runs, and has no public API."""
