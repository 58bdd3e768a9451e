"""SigLIP's text tower, on the vision tower's blocks."""

import string
import unicodedata
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from moonvit3d._utils.checks import require_extra
from moonvit3d._utils.hub import load_tokenizer
from moonvit3d._utils.text import require_unicode
from moonvit3d.checkpoints import TextEncoderFiles
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.model.block import Block, dense_attention, make_norm

_BATCH_TEXTS = 64
_MAX_CHARACTERS = 2**14  # far more than the tokens that are read, and quick to tokenize
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)

Tokenize = Callable[[list[str]], list[list[int]]]


class TextTower(nn.Module):
    """Everything but the token embeddings. Their table is larger than all the rest, and few of its rows are read."""

    def __init__(self, config: MoonViT3DConfig, length: int, output_size: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(length, config.hidden_size))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.final_norm = make_norm(config)
        self.head = nn.Linear(config.hidden_size, output_size)

    def forward(self, embedded: Tensor) -> Tensor:
        """(texts, length, D) -> (texts, width). SigLIP attends to the padding too, and reads the last position."""
        x = embedded + self.positions
        for block in self.blocks:
            x = block(x, dense_attention)
        vectors: Tensor = self.head(self.final_norm(x[:, -1]))
        return vectors


class TextEncoder:
    """Texts to unit vectors. Of the embedding table, only the rows that a text uses are read from the file."""

    def __init__(self, files: TextEncoderFiles, device: torch.device, dtype: torch.dtype) -> None:
        self._files = files.files
        config, self._table, tensors = files.read()
        try:
            with torch.device("meta"):
                self._tower = TextTower(config, len(tensors["positions"]), len(tensors["head.weight"]))
            is_editable = not self._files.on_hub  # the hub's cache never rewrites a file, so it may stay mapped
            placed = {name: tensor.to(device, dtype, copy=is_editable) for name, tensor in tensors.items()}
            self._tower.load_state_dict(placed, assign=True)
        except (KeyError, RuntimeError) as error:
            raise files.mismatch(error) from error
        self._rows: dict[int, Tensor] = {}
        self._tokenize, self._pad = _open_tokenizer(files)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """float32 (texts, width), unit length."""
        ids = self.token_ids(texts)
        batches = [ids[first : first + _BATCH_TEXTS] for first in range(0, len(ids), _BATCH_TEXTS)]
        return F.normalize(torch.cat([self._tower(self._embed(batch)) for batch in batches]).float()).cpu()

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """As SigLIP was trained: in Unicode NFC, in lower case, and padded to the full length."""
        length, rows = len(self._tower.positions), self._uncut_ids(texts)
        if any(len(row) > length for row in rows):
            warnings.warn(f"The text encoder reads only the first {length} tokens of a text.", stacklevel=4)
        ending = self._tokenize([""])[0]  # a text that is cut keeps its end token
        rows = [row if len(row) <= length else row[: length - len(ending)] + ending for row in rows]
        return [row + [self._pad] * (length - len(row)) for row in rows]

    def is_cut(self, text: str) -> bool:
        return len(self._uncut_ids([text])[0]) > len(self._tower.positions)

    def _uncut_ids(self, texts: Sequence[str]) -> list[list[int]]:
        for text in texts:
            require_unicode(text)
        return self._tokenize([unicodedata.normalize("NFC", text[:_MAX_CHARACTERS].lower()) for text in texts])

    def _embed(self, ids: list[list[int]]) -> Tensor:
        if unread := {token for row in ids for token in row} - self._rows.keys():
            self._files.check_not_overwritten()
            self._rows |= {token: self._table[token].clone() for token in unread}
        return torch.stack([torch.stack([self._rows[token] for token in row]) for row in ids]).to(self._tower.positions)


def _open_tokenizer(files: TextEncoderFiles) -> tuple[Tokenize, int]:
    """A tokenizer that reads special tokens in a text as plain text, and the id of the padding token."""
    settings_path, path = files.tokenizer_settings(), files.find("tokenizer.json")
    if path is None:  # transformers saves SigLIP 1 with a SentencePiece model alone
        require_extra("transformers", "A text encoder without tokenizer.json")
        slow = load_tokenizer(files.files.source, files.tokenizer_files()[0].parent)
        return lambda texts: slow(texts, split_special_tokens=True)["input_ids"], slow.pad_token_id

    settings = files.files.read_json(settings_path)
    try:
        tokenizer = Tokenizer.from_buffer(path.read_bytes())
        pad = settings["pad_token"]
        (pad_id,) = tokenizer.encode(pad["content"] if isinstance(pad, dict) else pad, add_special_tokens=False).ids[:1]
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path}: its tokenizer cannot be loaded ({error}). Download it again.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    # SigLIP 1 was trained without any punctuation, and its tokenizer.json keeps some.
    table = _WITHOUT_PUNCTUATION if settings.get("tokenizer_class") == "SiglipTokenizer" else {}
    return lambda texts: [tokenizer.encode(text.translate(table)).ids for text in texts], pad_id
