"""Reads a VLM's config and tokenizer. SmolVLM, and folders of format 1, are converted into today's model."""

from typing import Any

from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from moonvit3d._utils.hub import load_tokenizer, transformers_loading
from moonvit3d.checkpoints import Checkpoint, CheckpointFiles, read_tensors
from moonvit3d.checkpoints.families import native, native_vlm
from moonvit3d.checkpoints.families.inflated import SMOLVLM
from moonvit3d.errors import CheckpointError
from moonvit3d.vlm.configuration import MoonViT3DVlmConfig

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
)  # fmt: skip
_SUBFOLDER = "language_model"  # of format 1
# SmolVLM's own template, less the handling of lists of parts: the media are already text when it is applied.
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}<end_of_utterance>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
# The config, the tokenizer, and the generation config, which is None where transformers reads it from the folder.
Description = tuple[MoonViT3DVlmConfig, Any, Any]


def describe_vlm(checkpoint: Checkpoint) -> Description:
    """Reads no weights."""
    files, raw = checkpoint.files, checkpoint.raw_config
    if not checkpoint.is_vlm:
        raise CheckpointError(
            f"{files.source}: has no language model that VideoLM can load. Use SmolVLM or a saved VLM; "
            "join a tower to a language model with VideoLM.attach or `moonvit3d train --lm`; or, for the whole of "
            "Kimi, use swap_vision_tower."
        )
    if checkpoint.family is native.NATIVE:
        return _describe_format_1(checkpoint)

    for name in TOKENIZER_FILES:
        files.find(name)
    native_vlm.verify_tokenizer(files)
    tokenizer = load_tokenizer(files.source, files.folder)
    if checkpoint.family is SMOLVLM:
        tokenizer.chat_template = _SMOLVLM_TEMPLATE
        generation = {"eos_token_id": tokenizer.convert_tokens_to_ids("<end_of_utterance>")}
        text_config = {"model_type": "llama"} | raw["text_config"]
        return _describe(checkpoint, text_config, tokenizer, generation, prompt_format="smolvlm")
    with transformers_loading(files.source, None, "its config.json cannot be read"):
        vision: dict[str, Any] = {"vision_config": {"config": checkpoint.config.to_dict()}}
        return MoonViT3DVlmConfig(**raw | vision), tokenizer, None


def convert_language_model(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The language model's tensors of SmolVLM or of format 1, under the names that they have in the VLM."""
    files = checkpoint.files
    if checkpoint.family is SMOLVLM:
        tensors = read_tensors(files, lambda name: name.startswith(("model.text_model.", "lm_head.")))
    else:
        for name in native_vlm.read_format_1_description(files)["files"]:
            files.require(name)
        tensors = read_tensors(CheckpointFiles(files.folder / _SUBFOLDER), lambda _: True)
    return {"language_model." + name.replace("model.text_model.", "model."): each for name, each in tensors.items()}


def _describe_format_1(checkpoint: Checkpoint) -> Description:
    files, folder = checkpoint.files, checkpoint.files.folder / _SUBFOLDER
    stored = native_vlm.read_format_1_description(files)
    for name in stored["files"]:
        if not name.endswith(".safetensors"):
            files.require(name)
    text_config = files.read_json(files.require(f"{_SUBFOLDER}/config.json"))
    path = folder / "generation_config.json"
    generation = files.read_json(path) if path.exists() else {"eos_token_id": text_config.get("eos_token_id")}
    fields = {name: stored[name] for name in ("prompt_format", "untrained_projector")}
    return _describe(checkpoint, text_config, load_tokenizer(files.source, folder), generation, **fields)


def _describe(checkpoint: Checkpoint, text_config: Any, tokenizer: Any, generation: Any, **fields: Any) -> Description:
    with transformers_loading(checkpoint.files.source, None, "its language model's config cannot be read"):
        vision, text = {"config": checkpoint.config.to_dict()}, AutoConfig.for_model(**text_config)
        config = MoonViT3DVlmConfig(vision_config=vision, text_config=text, **fields)
        config.adopt_tokens(tokenizer, generation.get("eos_token_id"))
        ends = {"eos_token_id": config.end_of_turn_ids or None, "_from_model_config": False}
        return config, tokenizer, GenerationConfig(**generation | ends)
