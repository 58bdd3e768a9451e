"""Putting visual tokens among text embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor


def splice(text_embeddings: Tensor, placeholder_mask: Tensor, tokens: Tensor | Sequence[Tensor]) -> Tensor:
    """Put visual tokens in place of the placeholders among text embeddings. Gradients reach both.

    Args:
        text_embeddings: (batch, length, width).
        placeholder_mask: bool (batch, length), true where a visual token belongs.
        tokens: (count, width), in reading order over the whole batch, or one such tensor per row.

    Returns:
        A new tensor of the shape of `text_embeddings`.

    Raises:
        ValueError: The mask's shape, or the number or width of the tokens, does not fit.
    """
    if placeholder_mask.dtype != torch.bool or placeholder_mask.shape != text_embeddings.shape[:-1]:
        raise ValueError(
            f"placeholder_mask must be bool of shape {tuple(text_embeddings.shape[:-1])}, not "
            f"{placeholder_mask.dtype} {tuple(placeholder_mask.shape)}."
        )
    if not isinstance(tokens, Tensor) or tokens.ndim == 3:
        per_row, counts = placeholder_mask.sum(-1).tolist(), [len(row) for row in tokens]
        if per_row != counts:
            raise ValueError(f"The rows have {per_row} placeholders, but {counts} visual tokens.")
        tokens = torch.cat(list(tokens))
    if tokens.shape[1:] != text_embeddings.shape[-1:]:
        raise ValueError(
            f"Visual tokens of shape {tuple(tokens.shape)} do not fit text embeddings of width "
            f"{text_embeddings.shape[-1]}. Use the projector that belongs to this language model."
        )
    if (places := int(placeholder_mask.sum())) != len(tokens):
        raise ValueError(f"The text has {places} placeholders, but there are {len(tokens)} visual tokens.")
    mask = placeholder_mask.to(text_embeddings.device)
    return text_embeddings.masked_scatter(mask[..., None], tokens.to(text_embeddings))
