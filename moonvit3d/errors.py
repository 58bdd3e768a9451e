"""The exceptions. A message names the file, the cause and the remedy."""


class MediaError(ValueError):
    """An image or video cannot be read."""


class CheckpointError(ValueError):
    """A model cannot be found, read or matched to its config."""
