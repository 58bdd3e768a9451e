"""Scores each moment of a video against texts."""

import os
from collections.abc import Sequence

from moonvit3d._utils.checks import require_number
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import Media, can_reopen, open_media
from moonvit3d.sampling import Sampling, resolve_sampling, sampling_or_default, search_sampling
from moonvit3d.timeline.segments import MIN_SCORE, SMOOTHING, Doubles, Segment, find_segments


def label_timeline(
    video: "Media | Embedding",
    labels: Sequence[str],
    encoder: Encoder,
    sampling: Sampling | None = None,
    *,
    min_score: float = MIN_SCORE,
    smoothing: float = SMOOTHING,
    progress: bool = False,
) -> list[Segment]:
    """Say which of some texts describes each stretch of a video, if any does.

    Args:
        video: A video, or its `Embedding` from the same model.
        labels: The texts, such as ["a bird", "a street"].
        encoder: A SigLIP model.
        sampling: How to sample a video. By default, as for a new index.
        min_score: The probability below which no label fits. With 0, the best label is always given.
        smoothing: The cost of a change of label, in logits times seconds. With 0, each group stands alone.
        progress: Show a progress bar on stderr.

    Returns:
        Segments in order of time, without gaps. Neighbours differ in their label.

    Raises:
        MediaError: The video cannot be read.
        CheckpointError: The model was saved without its logit scale and bias.
        ValueError: An option is invalid, the model has no text encoder, or another model or method made the
            embedding.
    """
    check_options(video, labels, sampling, min_score=min_score, smoothing=smoothing)
    labels = list(dict.fromkeys(labels))
    identity = encoder.model.identity
    if encoder.model.text_encoder_files is None:
        raise ValueError(f"{identity} has no text encoder, which a timeline needs. SigLIP models have one.")
    if isinstance(video, Embedding):
        if video.model.fingerprint != identity.fingerprint:
            raise ValueError(f"The embedding was made by {video.model}, not by {identity}. Use that model.")
        video.require_method(resolve_sampling(sampling, encoder.model).method, str(identity))

    scale, bias = encoder.model.text_encoder_files.scale_and_bias()
    texts = encoder.encode_text(labels)
    if isinstance(video, Embedding):
        embedding = video
    else:
        (embedding,) = encoder.encode(
            [video], search_sampling(sampling, encoder.model), tokens=False, progress=progress
        )
    logits = scale * (embedding.vectors @ texts.T).double().numpy() + bias  # (groups, labels)

    starts, ends = embedding.start_seconds.numpy(), _end_seconds(video, embedding)
    return find_segments(logits, labels, starts, ends, min_score=min_score, smoothing=smoothing)


def check_options(
    video: "Media | Embedding",
    labels: Sequence[str],
    sampling: Sampling | None,
    *,
    min_score: float = MIN_SCORE,
    smoothing: float = SMOOTHING,
) -> None:
    """Everything that can be refused without a model."""
    if isinstance(video, list | tuple):
        raise ValueError("A timeline is of one video. For frames in a list, pass Clip(frames, fps).")
    if isinstance(labels, str) or not labels or not all(isinstance(text, str) and text.strip() for text in labels):
        raise ValueError(f'The labels must be a list of texts, such as ["a bird", "a street"], not {labels!r}.')
    if require_number("min_score", min_score, allow_zero=True) >= 1:
        raise ValueError(f"min_score is a probability, and must be below 1, not {min_score!r}.")
    require_number("smoothing", smoothing, allow_zero=True)
    if isinstance(video, Embedding) and not video.was_sampled_with(sampling_or_default(sampling)):
        raise ValueError(f"The embedding was made with {video.sampling}. To sample otherwise, pass the video.")
    if isinstance(video, str | os.PathLike):
        with open_media(video):
            pass


def _end_seconds(video: "Media | Embedding", embedding: Embedding) -> Doubles:
    """The last sample's interval can run past the end of the video."""
    ends: Doubles = embedding.end_seconds.numpy()
    if isinstance(video, Embedding) or not can_reopen(video):
        return ends
    with open_media(video) as source:
        return ends.clip(max=source.duration) if source.duration else ends
