"""The exceptions. A message names the file, the cause and the remedy."""


class MediaError(ValueError):
    """An image or video cannot be read."""


class CheckpointError(ValueError):
    """A model cannot be found, read or matched to its config."""


class MediaWarning(UserWarning):
    """An image or video was read, but not all of it, or not as a player would show it."""


class NotFiniteError(ValueError):
    """The model's output for an input holds infinity or NaN."""


INPUT_FAILURES = (MediaError, NotFiniteError, MemoryError)  # any other error is not the input's fault
