"""transformers' configs of the encoder and of a VLM."""

from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from moonvit3d.checkpoints.families import native, native_vlm
from moonvit3d.config import MoonViT3DConfig

_FILE_ENTRIES = ("checksums", "rounded_from")  # they describe one folder's files, and must not be saved into another


class MoonViT3DTransformersConfig(PreTrainedConfig):
    """`.config` holds the fields of `MoonViT3DConfig`, which can also be read as attributes."""

    model_type = native.MODEL_TYPE
    auto_map: ClassVar[dict[str, str]] = {}  # TRL reads this, and `architectures`

    def __init__(self, config: dict[str, Any] | None = None, **others: Any) -> None:
        self.config = (native.read_config({"config": config}) if config else MoonViT3DConfig()).to_dict()
        others = {name: value for name, value in others.items() if name not in ("text_config", *_FILE_ENTRIES)}
        others.setdefault("architectures", ["MoonViT3DModel"])
        super().__init__(**others)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("config", {}):
            raise AttributeError(name)
        return self.config[name]

    def loader_options(self) -> dict[str, Any]:
        """The Auto classes set a keyword on the config instead of passing it on, if the config has that attribute."""
        return {name: value for name, value in vars(self).items() if name in self.config}


class MoonViT3DVlmConfig(PreTrainedConfig):
    """A tower with its projector, and a causal language model."""

    model_type = native.VLM_MODEL_TYPE
    auto_map: ClassVar[dict[str, str]] = {}
    sub_configs_defaults = {  # noqa: RUF012
        "vision_config": SubConfigSpec(MoonViT3DTransformersConfig),
        "text_config": SubConfigSpec(AutoConfig, model_type="llama"),
    }

    vision_config: Any = None
    text_config: Any = None
    prompt_format: str = "plain"  # or "kimi", or "smolvlm"
    image_token_id: int = -1  # stands in `input_ids` for each visual token
    end_of_turn_ids: list[int] | None = None  # the tokens that end an answer
    untrained_projector: str | None = None  # the fingerprint that a new projector had when it was attached
    format_version: int = native_vlm.FORMAT_VERSION

    def __post_init__(self, **others: Any) -> None:
        super().__post_init__(**{name: value for name, value in others.items() if name not in _FILE_ENTRIES})  # type: ignore[no-untyped-call]

    @property
    def encoder_config(self) -> MoonViT3DConfig:
        return MoonViT3DConfig.from_dict(self.vision_config.config)

    def set_method(self, frames_apart: bool | None, single_frames: bool | None) -> None:
        self.vision_config.config = self.encoder_config.with_method(frames_apart, single_frames).to_dict()

    @property
    def context_length(self) -> int | None:
        """The most tokens of prompt and answer together, or None if the language model states no limit."""
        text = self.text_config.get_text_config()  # past its original length, Phi-3 reads the ids again, without media
        return getattr(text, "original_max_position_embeddings", None) or getattr(text, "max_position_embeddings", None)

    def adopt_tokens(self, tokenizer: Any, eos_token_id: int | list[int] | None) -> None:
        """Choose the special ids, without adding to the vocabulary. `eos_token_id` is the language model's own."""
        ends = [*(eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]), tokenizer.eos_token_id]
        self.end_of_turn_ids = [token for token in dict.fromkeys(ends) if token is not None]

        # Without a token that is made for it, the byte 0xFF serves, since no UTF-8 text holds one.
        vocabulary, in_text = tokenizer.get_vocab(), tokenizer.encode("\xff \xff", add_special_tokens=False)
        names = ("<image>", "<|media_pad|>", "<0xFF>", "\xff")
        unused = (vocabulary[name] for name in names if name in vocabulary and vocabulary[name] not in in_text)
        self.image_token_id = next(unused, max(len(tokenizer), self.text_config.get_text_config().vocab_size))


AutoConfig.register(native.MODEL_TYPE, MoonViT3DTransformersConfig)
AutoConfig.register(native.VLM_MODEL_TYPE, MoonViT3DVlmConfig)
