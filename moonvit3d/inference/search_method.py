"""The method that search jobs use unless they are told otherwise."""

from dataclasses import replace

from moonvit3d.model import MoonViT3D
from moonvit3d.sampling import Sampling, sampling_or_default


def search_sampling(model: MoonViT3D, sampling: Sampling | None = None) -> Sampling:
    """Fills in the method that gives this model's best vectors.

    Joint attention hurts a tower that never learned it, so its frames attend apart, and what repeats is reused.
    Every other model keeps its exact arithmetic.
    """
    sampling = sampling_or_default(sampling)
    is_inflated = model.config.vector_pooling == "attention" and not model.trained_on_groups
    if not is_inflated or sampling.frames_apart is False or sampling.pool_time_first:
        return sampling
    return replace(sampling, frames_apart=True, reuse_patches=sampling.reuse_patches is not False)
