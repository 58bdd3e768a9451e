"""Tells which family a checkpoint is, converts it, and checks it strictly."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from einops import EinopsError

from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.files import StrPath
from moonvit3d.checkpoints.families import moonshot, native, native_vlm
from moonvit3d.checkpoints.families.family import Family, Tensors, with_time_weight
from moonvit3d.checkpoints.families.inflated import SIGLIP, SIGLIP_VISION, SMOLVLM
from moonvit3d.checkpoints.files import CheckpointFiles, Json, conversion_error
from moonvit3d.checkpoints.manifest import verify_manifest
from moonvit3d.checkpoints.shards import find_index, read_tensors
from moonvit3d.checkpoints.text_encoder import TextEncoderFiles
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.sampling import Sampling

_INFLATED = {"siglip": SIGLIP, "siglip_vision_model": SIGLIP_VISION, "smolvlm": SMOLVLM, "idefics3": SMOLVLM}
_NAFLEX = ("siglip2", "siglip2_vision_model")  # SigLIP 2 at a fixed resolution has the type "siglip"
_REMEDY = "Check that config.json belongs to these weights, or download the checkpoint again."


class Checkpoint:
    """Opening one reads its config. Only `read` touches the weights."""

    def __init__(self, files: CheckpointFiles) -> None:
        self.files = files
        self.raw_config = raw = files.read_json(files.require_config())
        with self._translating_errors():
            self.family = self._identify(raw)
            if self.family is native.NATIVE:
                self.config, self.records = native.read_config(raw, files), native.fingerprinted_records(raw)
            else:
                preprocessor = {} if self.family is native_vlm.NATIVE_VLM else read_preprocessor_config(files)
                self.config, self.records = self.family.read_config(raw, preprocessor), {}
            self.rounded_from: dict[str, str] = dict(raw.get("rounded_from", {}))  # see `IdentityTracker`
        self.text_encoder_files = None
        if self.family is SIGLIP or (self.family is native.NATIVE and raw.get("text_config") is not None):
            self.text_encoder_files = TextEncoderFiles(
                files, raw.get("text_config") or {}, in_subfolder=self.family is native.NATIVE
            )

    @cached_property
    def is_vlm(self) -> bool:
        """Whether it has a language model that `VideoLM` can load."""
        if self.family is native.NATIVE:
            return self.files.find(native.VLM_DESCRIPTION, unknown_is_absent=True) is not None
        return self.family in (SMOLVLM, native_vlm.NATIVE_VLM)

    @property
    def sampling(self) -> Sampling:
        """The one that a VLM was saved with."""
        has_own = self.is_vlm and self.family is not SMOLVLM
        with self._translating_errors():
            return Sampling.from_stored(
                native_vlm.read_processor_settings(self.files).get("sampling", {}) if has_own else {}
            )

    def read(self) -> tuple[MoonViT3DConfig, Tensors]:
        """The tensors under our names, and the config as far as they correct it."""
        theirs = read_tensors(self.files, self.family.is_vision)
        with self._translating_errors():
            if not theirs:
                raise ValueError("it holds no vision tensors")
            config, tensors = self.family.convert(self.config, theirs)
        lacks_projector = config.projector != "none" and not any(name.startswith("projector.") for name in tensors)
        if lacks_projector and self.family is moonshot.MOONSHOT and find_index(self.files) is None:
            warnings.warn(
                f"{self.files.source} holds a tower and no projector, so its tokens are merged tower features.",
                stacklevel=2,
            )
            config = replace(config, projector="none")
        return config, with_time_weight(tensors)

    def check(self, tensors: Tensors, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise unless the tensors are exactly those that the model has."""
        with self._translating_errors():
            patch_weight = tensors.get("tower.patch_embed.weight")
            if patch_weight is not None and patch_weight.shape[1:] == (*[self.config.patch_size] * 2, 3) != (3, 3, 3):
                raise conversion_error(self.files.source, "an MLX")  # its convolutions have their channels last
            for problem, names in (("missing", shapes.keys() - tensors), ("unexpected", tensors.keys() - shapes)):
                if names:
                    listed = ", ".join(sorted(map(self.family.their_name, names))[:3])
                    raise ValueError(f"{problem} vision tensors ({len(names)} in all): {listed}")
            for name, tensor in tensors.items():
                if tensor.shape != shapes[name]:
                    found, wanted = tuple(tensor.shape), tuple(shapes[name])
                    raise ValueError(
                        f"{self.family.their_name(name)} has shape {found}, where the config needs {wanted}"
                    )
                if not tensor.is_floating_point() or tensor.element_size() < 2:
                    raise ValueError(f"{self.family.their_name(name)} is {tensor.dtype}; quantized weights cannot load")

    def _identify(self, raw: Json) -> Family:
        if native.recognises(raw):
            path = self.files.folder / "config.json"
            is_encoder = raw["model_type"] == native.MODEL_TYPE
            newest = native.FORMAT_VERSION if is_encoder else native_vlm.FORMAT_VERSION
            check_format_version(raw["format_version"], newest, path, CheckpointError)
            verify_manifest(self.files, "config.json", raw)
            return native.NATIVE if is_encoder else native_vlm.NATIVE_VLM
        if "group_size" in (raw.get("quantization") or ()):  # MLX's key; transformers' is `quantization_config`
            raise conversion_error(self.files.source, "an MLX")
        if raw.get("model_type") in _INFLATED:
            return _INFLATED[raw["model_type"]]
        if raw.get("model_type") in _NAFLEX:
            raise CheckpointError(
                f"{self.files.source}: is SigLIP 2 NaFlex, whose patch embedding and resizing are not supported. "
                "Use a fixed-resolution SigLIP or SigLIP 2, such as google/siglip2-base-patch16-224."
            )
        if moonshot.recognises(raw):
            return moonshot.MOONSHOT
        raise CheckpointError(
            f"{self.files.source}: in config.json, the model type {raw.get('model_type')!r} is unknown. Use a "
            "checkpoint of Kimi K2.5, Kimi K3, Kimi-VL, MoonViT, LocateAnything, SigLIP or SmolVLM, or a folder from "
            "save_pretrained."
        )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """The converters are pure and know no file name. A config of the wrong structure can raise any of these."""
        try:
            yield
        except CheckpointError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError, EinopsError) as error:
            cause = str(error).rstrip(".") if isinstance(error, ValueError) else f"it is malformed ({error!r})"
            raise CheckpointError(f"{self.files.source}: {cause}. {_REMEDY}") from error


def open_checkpoint(source: StrPath, **hub_options: Any) -> Checkpoint:
    """Reads the config of a hub id or a folder, and no weights. The options are those of `CheckpointFiles`."""
    return Checkpoint(CheckpointFiles(source, **hub_options))


_NESTED, _SEPARATE = "processor_config.json", "preprocessor_config.json"


def read_preprocessor_config(files: CheckpointFiles) -> Json:
    """The image processor's settings, if any. Those that transformers 5 nests in the processor's file come first."""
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
