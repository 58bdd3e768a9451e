"""The language model of a VLM on disk: SmolVLM's, a plain language model's, and our own saved format."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, GenerationConfig

from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.hub import load_strictly, load_tokenizer, quiet_transformers
from moonvit3d.checkpoints import Checkpoint, CheckpointFiles, read_tensors, verify_manifest, write_manifest
from moonvit3d.checkpoints.families.inflated import SMOLVLM
from moonvit3d.checkpoints.families.native import NATIVE, VLM_DESCRIPTION
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.vlm.prompts import FORMATS, PromptTokenizer

FORMAT_VERSION = 1
SUBFOLDER = "language_model"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class LanguageParts(NamedTuple):
    """What a VLM has beside its encoder: the language model, its tokenizer, and the name of its prompt format."""

    model: Any
    tokenizer: Any
    prompt_format: str
    untrained_projector: str | None = None  # the fingerprint that a new projector had when it was attached
    knows_only_frames: bool = False  # neither the tower nor the projector has learned from groups


def load_language_model(source: str | Path, *, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """Load any causal language model strictly, without pickle or remote code.

    Args:
        source: A hub id or a folder.
        device: Where it runs.
        dtype: The dtype of its weights.

    Returns:
        The model, in evaluation mode, and its tokenizer.

    Raises:
        CheckpointError: Either cannot be loaded, or a tensor is missing.
    """
    name, safe = str(source), {"trust_remote_code": False}
    model = load_strictly(AutoModelForCausalLM, name, source, device, dtype=dtype, use_safetensors=True, **safe)
    return model, load_tokenizer(name, source)


def is_vlm(checkpoint: Checkpoint) -> bool:
    """True for SmolVLM and for a saved VLM."""
    family = checkpoint.family
    return family is SMOLVLM or (family is NATIVE and checkpoint.files.find(VLM_DESCRIPTION) is not None)


def check_is_vlm(checkpoint: Checkpoint) -> None:
    """Refuse a tower without a language model, before any weights are fetched."""
    if not is_vlm(checkpoint):
        raise CheckpointError(
            f"{checkpoint.files.source}: has no language model that VideoLM can load. Use SmolVLM or a saved VLM; "
            "join a tower to a language model with VideoLM.attach or `moonvit3d train --lm`; or, for the whole of "
            "Kimi, use swap_vision_tower."
        )


def load_language_parts(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> LanguageParts:
    """Load the language model of a VLM."""
    files = checkpoint.files
    if checkpoint.family is SMOLVLM:
        return _load_smolvlm(files, checkpoint.raw_config["text_config"], device, dtype)

    description = _read_description(files)
    for name in description["files"]:
        files.require(name)
    model, tokenizer = load_language_model(files.folder / SUBFOLDER, device=device, dtype=dtype)
    recorded = description["prompt_format"], description["untrained_projector"], knows_only_frames(checkpoint)
    return LanguageParts(model, tokenizer, *recorded)


def knows_only_frames(checkpoint: Checkpoint) -> bool:
    """True for SmolVLM, and for a VLM that was saved as one that never learned from groups."""
    if checkpoint.family is NATIVE and is_vlm(checkpoint):
        return _read_description(checkpoint.files).get("knows_only_frames") is True
    return checkpoint.family is SMOLVLM


def read_prompt_format(checkpoint: Checkpoint, config: MoonViT3DConfig) -> str:
    """A key of `FORMATS`. A lone tower is known by its projector, which only the loaded `config` may show."""
    if checkpoint.family is NATIVE and is_vlm(checkpoint):
        return str(_read_description(checkpoint.files)["prompt_format"])
    if config.projector == "linear":
        return "smolvlm"
    if config.projector == "prenorm_mlp" and config.time_embedding == "sinusoid" and config.frames_per_group > 1:
        return "kimi"  # Kimi-VL, which has single frames, has other marks
    raise CheckpointError(
        f"{checkpoint.files.source}: belongs to no language model whose prompt format is known. "
        "Use Kimi K2.5, SmolVLM or a saved VLM."
    )


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def stop_ids(generation_config: Any, tokenizer: Any) -> list[int]:
    configured = generation_config.eos_token_id
    ids = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(ids) if token is not None]


def load_prompt_tokenizer(checkpoint: Checkpoint) -> tuple[PromptTokenizer, int | None]:
    """A VLM's, with its context length, without reading the language model's weights."""
    files, name = checkpoint.files, read_prompt_format(checkpoint, checkpoint.config)
    if checkpoint.family is SMOLVLM:
        tokenizer, config = _load_smolvlm_tokenizer(files), _smolvlm_config(checkpoint.raw_config["text_config"])
        generation = _smolvlm_generation(tokenizer)
    else:
        for each in _read_description(files)["files"]:
            if not each.endswith(".safetensors"):
                files.require(each)
        tokenizer = load_tokenizer(files.source, folder := files.folder / SUBFOLDER)
        with quiet_transformers():
            config = AutoConfig.for_model(**files.read_json(folder / "config.json"))
        has_own = (path := folder / "generation_config.json").exists()
        generation = GenerationConfig(eos_token_id=files.read_json(path).get("eos_token_id")) if has_own else config
    return PromptTokenizer(tokenizer, name, stop_ids(generation, tokenizer)), context_length(config)


def _read_description(files: CheckpointFiles) -> dict[str, Any]:
    description = files.read_json(path := files.require(VLM_DESCRIPTION))
    check_format_version(description.get("format_version"), FORMAT_VERSION, path, CheckpointError)
    verify_manifest(files, VLM_DESCRIPTION, description)

    match description:
        case {"prompt_format": str(name), "untrained_projector": str() | None, "files": list(names)}:
            if name in FORMATS and all(isinstance(each, str) for each in names):
                return description
    raise CheckpointError(f"{path}: is damaged, since an entry is missing or invalid. Restore it, or save again.")


def _load_smolvlm(files: CheckpointFiles, text_config: Any, device: torch.device, dtype: torch.dtype) -> LanguageParts:
    config = _smolvlm_config(text_config)
    tensors = read_tensors(files, lambda name: name.startswith(("model.text_model.", "lm_head.")))
    tensors = {name.replace("model.text_model.", "model."): tensor for name, tensor in tensors.items()}
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = load_strictly(model_class, files.source, None, device, config=config, state_dict=tensors, dtype=dtype)
    tokenizer = _load_smolvlm_tokenizer(files)
    model.generation_config = _smolvlm_generation(tokenizer)
    return LanguageParts(model, tokenizer, "smolvlm", knows_only_frames=True)


def _smolvlm_config(text_config: Any) -> Any:
    with quiet_transformers():
        return AutoConfig.for_model(**{"model_type": "llama"} | text_config)


def _smolvlm_generation(tokenizer: Any) -> Any:
    return GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids("<end_of_utterance>"))


def _load_smolvlm_tokenizer(files: CheckpointFiles) -> Any:
    for name in (*_TOKENIZER_FILES, "chat_template.jinja"):
        files.find(name, unknown_is_absent=True)
    tokenizer = load_tokenizer(files.source, files.folder)
    # Its own template, less the handling of lists of parts: the media are already text when it is applied.
    tokenizer.chat_template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}<end_of_utterance>{{ '\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    return tokenizer


def save_language_parts(folder: Path, parts: LanguageParts, state_dict: Any = None) -> None:
    """Write the language model and `video_lm.json`."""
    with quiet_transformers():
        parts.model.save_pretrained(folder / SUBFOLDER, state_dict=state_dict)
        parts.tokenizer.save_pretrained(folder / SUBFOLDER)

    written = sorted(path for path in (folder / SUBFOLDER).rglob("*") if path.is_file())
    description = {
        "format_version": FORMAT_VERSION,
        "prompt_format": parts.prompt_format,
        "untrained_projector": parts.untrained_projector,
        "knows_only_frames": parts.knows_only_frames,
        "files": [path.relative_to(folder).as_posix() for path in written],
    }
    write_manifest(folder / VLM_DESCRIPTION, description, written)


def saved_language_files(folder: Path) -> set[Path]:
    """List the language model's files, as a save in this folder recorded them."""
    try:
        names = _read_description(CheckpointFiles(folder))["files"]
    except CheckpointError:
        return set()
    return {path for path in (folder / SUBFOLDER).rglob("*") if path.relative_to(folder).as_posix() in names}
