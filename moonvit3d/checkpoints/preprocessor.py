"""Finds a checkpoint's preprocessing settings where transformers looks for them."""

import warnings

from moonvit3d.checkpoints.files import CheckpointFiles, Json

_NESTED, _SEPARATE = "processor_config.json", "preprocessor_config.json"


def read_preprocessor_config(files: CheckpointFiles) -> Json:
    """Read the image processor's settings. Those that transformers 5 nests in the processor's file come first.

    Args:
        files: The checkpoint.

    Returns:
        The settings, with a nested video processor's under `video_processor`. Empty if the checkpoint has none.

    Raises:
        CheckpointError: A file is not JSON, or the hub is out of reach and the model is not in the cache.
    """
    was_fetched = files.is_known_absent(_SEPARATE) or any(
        path.name == _SEPARATE or path.suffix == ".safetensors" for path in files.folder.iterdir()
    )
    processor = files.read_json(path) if (path := files.find(_NESTED, unknown_is_absent=was_fetched)) else {}
    if isinstance(processor.get("image_processor"), dict):
        return {**processor["image_processor"], "video_processor": processor.get("video_processor")}

    if path := files.find(_SEPARATE, unknown_is_absent=was_fetched):
        return files.read_json(path)
    if not files.is_known_absent(_SEPARATE) or not (processor or files.is_known_absent(_NESTED)):
        warnings.warn(
            f"{files.source}: the cache has no preprocessor config, and the hub cannot be asked for one, so the "
            "default preprocessing is used. Load the model once with access to the hub to be sure.",
            stacklevel=2,
        )
    return {}
