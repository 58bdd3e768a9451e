"""The method that search jobs use unless they are told otherwise."""

from dataclasses import replace

from moonvit3d.model import MoonViT3D
from moonvit3d.sampling import Sampling, sampling_as_trained


def search_sampling(model: MoonViT3D, sampling: Sampling | None = None) -> Sampling:
    """Fills in the method that gives this model's best vectors.

    A model that was trained for retrieval gets the method that it was trained with. Joint attention hurts a tower
    that never learned it, so its frames attend apart, and what repeats is reused. Every other model keeps its exact
    arithmetic.
    """
    config, sampling = model.config, sampling_as_trained(sampling, model.config)
    if config.trained_on_groups is not None:
        is_as_trained = sampling.method.frames_apart == config.trained_apart
        reuses = config.trained_with_reuse and is_as_trained and sampling.reuse_patches is None
        return replace(sampling, reuse_patches=True) if reuses else sampling

    is_inflated = config.vector_pooling == "attention" and not model.trained_on_groups
    if not is_inflated or sampling.frames_apart is False or sampling.pool_time_first:
        return sampling
    return replace(sampling, frames_apart=True, reuse_patches=sampling.reuse_patches is not False)
