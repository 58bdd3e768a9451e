"""SigLIP's text tower, through transformers."""

import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d._utils.checks import require_extra
from moonvit3d._utils.hub import load_strictly, load_tokenizer, quiet_transformers
from moonvit3d._utils.text import require_unicode
from moonvit3d.checkpoints import TextEncoderFiles

_BATCH_TEXTS = 64


class TextEncoder:
    def __init__(self, files: TextEncoderFiles, device: torch.device, dtype: torch.dtype) -> None:
        require_extra("transformers", "Encoding text")
        from transformers import SiglipTextConfig, SiglipTextModel

        with quiet_transformers():
            config = SiglipTextConfig(**files.config)
        self._tokenizer = load_tokenizer(files.files.source, files.tokenizer_files()[0].parent)
        self._length = config.max_position_embeddings
        self._model = load_strictly(
            SiglipTextModel, files.files.source, None, config=config, state_dict=files.tensors(), dtype=dtype
        ).to(device)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """float32 (texts, hidden), unit length."""
        for text in texts:
            require_unicode(text)

        # SigLIP reads its last position, and was trained on lower-case text padded to the full length.
        # SigLIP 2's tokenizer does not lower the case by itself.
        ids = self._tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            truncation=True,
            max_length=self._length,
            split_special_tokens=True,
        )["input_ids"]
        if any(row[-2] != self._tokenizer.pad_token_id for row in ids):
            warnings.warn(f"The text encoder reads only the first {self._length} tokens of a text.", stacklevel=3)
        batches = torch.tensor(ids, device=self._model.device).split(_BATCH_TEXTS)
        return F.normalize(torch.cat([self._model(input_ids=batch).pooler_output for batch in batches]).float()).cpu()
