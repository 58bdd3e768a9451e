"""How a VLM that learned from single frames only is shown a video. It misreads a group in which something moves."""

from dataclasses import replace

from moonvit3d.sampling import Sampling


def moving_frames_apart(sampling: Sampling) -> Sampling:
    """Pool only frames that agree. Each attends to itself alone, and what repeats in them is computed once.

    Args:
        sampling: What the caller asked for. Its `max_tokens` is dropped, and must be checked by counting.

    Returns:
        The sampling to use while the context has room.
    """
    apart = sampling.frames_apart is not False
    reuse = apart if sampling.reuse_patches is None else sampling.reuse_patches
    return replace(sampling, max_tokens=None, split_at_motion=True, frames_apart=apart, reuse_patches=reuse)
