"""A sentence-transformers module that embeds texts, images and videos, with our decoding."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, Self

import torch

from moonvit3d._utils.checks import check_format_version, require_extra
from moonvit3d._utils.files import StrPath
from moonvit3d._utils.text import is_data_url, read_data_url
from moonvit3d.errors import CheckpointError
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import READABLE_SUFFIXES, Clip
from moonvit3d.sampling import Sampling, sampling_or_default

require_extra("sentence-transformers", "moonvit3d.sentence_transformers_module")

from sentence_transformers.base.modality import infer_modality  # noqa: E402
from sentence_transformers.base.modules import InputModule  # noqa: E402

FORMAT_VERSION = 1


class MoonViT3DModule(InputModule):
    """Gives each input's unit vector, as `Encoder.encode` does. It computes no gradients.

    Args:
        model: An `Encoder`, or a hub id or folder to load one from.
        sampling: Which frames to use, and how large.
        frames_apart: As for `Encoder.from_pretrained`, for a model that is loaded here.

    Raises:
        CheckpointError: The model cannot be loaded.
    """

    config_file_name = "moonvit3d_module.json"

    def __init__(
        self, model: Encoder | StrPath, *, sampling: Sampling | None = None, frames_apart: bool | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sampling = sampling_or_default(sampling)
        if not isinstance(model, Encoder):
            model = Encoder.from_pretrained(model, device="cpu", frames_apart=frames_apart)
        elif frames_apart not in (None, model.config.frames_apart):
            raise ValueError("This Encoder is loaded already. Pass frames_apart to Encoder.from_pretrained.")
        self.encoder = model
        self.network = self.encoder.model  # as a submodule, so that `.to` moves it

    @property
    def modalities(self) -> list[Any]:
        """sentence-transformers calls a batch of mixed kinds a message."""
        return [*(["text"] if self.network.text_encoder_files else []), "image", "video", "message"]

    def get_embedding_dimension(self) -> int:
        return self.encoder.config.vector_size

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **_: Any) -> dict[str, Any]:
        """Only sorts texts from media. `forward` decodes as it goes, so that a long video takes no more memory."""
        texts, media = {}, {}
        for row, item in enumerate(inputs):
            if isinstance(item, Mapping) and len(item) == 1 and item.keys() <= {"text", "image", "video"}:
                ((kind, item),) = item.items()
            else:
                kind = "text" if isinstance(item, str) and not _names_media(item) else "media"
            if kind == "text":
                texts[row] = (prompt or "") + item
            else:
                media[row] = self._as_media(item)
        return {"texts": texts, "media": media}

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        texts, media = features["texts"], features["media"]
        vectors = dict(zip(texts, self.encoder.encode_text(list(texts.values())), strict=True)) if texts else {}
        if media:
            embeddings = self.encoder.encode(list(media.values()), self.sampling, tokens=False)
            vectors |= {row: embedding.vector for row, embedding in zip(media, embeddings, strict=True)}
        rows = torch.stack([vectors[row] for row in sorted(vectors)])
        return features | {"sentence_embedding": rows.to(self.network.device)}

    def get_config_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "sampling": self.sampling.to_dict()}

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
        self.encoder.save_pretrained(output_path)
        self.save_config(output_path)

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", **options: Any) -> Self:  # type: ignore[override]
        hub = {
            name: options[name] for name in ("token", "cache_folder", "revision", "local_files_only") if name in options
        }
        folder = cls.load_dir_path(model_name_or_path, subfolder, **hub) or model_name_or_path
        saved = cls.load_config(folder)
        check_format_version(saved.get("format_version"), FORMAT_VERSION, folder, CheckpointError)
        return cls(folder, sampling=Sampling.from_stored(saved["sampling"]))

    def _as_media(self, item: Any) -> Any:
        if isinstance(item, Mapping) and "video_metadata" in item:
            return Clip(item["array"], item["video_metadata"]["fps"])
        if isinstance(item, Mapping):
            raise ValueError(f"An input is one text, image or video, not a dict with {', '.join(map(str, item))}.")
        if isinstance(item, str) and is_data_url(item):
            return read_data_url(item, "An input")
        return item


def _names_media(text: str) -> bool:
    """sentence-transformers' rule, an existing file with a known suffix, for all the formats that we read."""
    is_media_file = PurePath(text).suffix.lower() in READABLE_SUFFIXES and os.path.isfile(text)  # noqa: PTH113
    return is_media_file or text.startswith("data:video/") or infer_modality(text, ["image", "video"]) != "text"
