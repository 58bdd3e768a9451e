"""The folder of a saved VLM, as far as it can be read and written without transformers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.files import StrPath, data_checksum, expand_home, file_checksum
from moonvit3d.checkpoints.families.family import Family
from moonvit3d.checkpoints.families.native import VLM_DESCRIPTION, check_save_folder
from moonvit3d.checkpoints.files import CheckpointFiles, Json, write_manifest
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError

FORMAT_VERSION = 2
PROCESSOR_FILE = "processor_config.json"
PROCESSOR_HEADER: Json = {"processor_class": "MoonViT3DProcessor", "format_version": 1}

NATIVE_VLM = Family(
    read_config=lambda raw, _: MoonViT3DConfig.from_dict(raw["vision_config"]["config"]),
    is_vision=lambda name: name.startswith("vision."),
    convert=lambda config, tensors: (config, {name.removeprefix("vision."): each for name, each in tensors.items()}),
    their_name=lambda name: f"vision.{name}",
)


def read_processor_settings(files: CheckpointFiles) -> Json:
    """What our processor saved in this folder, or nothing."""
    path = files.find(PROCESSOR_FILE)
    saved = files.read_json(path) if path else {}
    if not path or (saved.get("processor_class") != PROCESSOR_HEADER["processor_class"] and "checksums" not in saved):
        return {}
    check_format_version(saved.get("format_version"), PROCESSOR_HEADER["format_version"], path, CheckpointError)
    # The tokenizer's checksums stay when a user removes "checksums" to keep an edit. They must not look like damage.
    if "checksums" in saved or "tokenizer" not in saved:
        files.verify_manifest(PROCESSOR_FILE, saved)
    return saved


def tokenizer_checksums(files: CheckpointFiles) -> dict[str, str]:
    """By file name. They leave out padding and truncation, which change when a tokenizer is called and saved again."""
    contents: Json = {}
    if path := files.find("tokenizer.json"):
        contents[path.name] = files.read_json(path) | {"padding": None, "truncation": None}
    if path := files.find("tokenizer_config.json"):
        contents[path.name] = {name: files.read_json(path).get(name) for name in ("bos_token", "eos_token")}
    checksums = {name: data_checksum(values) for name, values in contents.items()}
    if path := files.find("chat_template.jinja"):
        checksums[path.name] = file_checksum(path)
    return checksums


def verify_tokenizer(files: CheckpointFiles) -> None:
    settings = read_processor_settings(files)
    if "checksums" not in settings:
        return
    found = tokenizer_checksums(files)
    for name, checksum in settings.get("tokenizer", {}).items():
        if found.get(name) != checksum:
            raise files.checksum_error(name, PROCESSOR_FILE)


def read_format_1_description(files: CheckpointFiles) -> Json:
    """Format 1 is an encoder's folder, with this file and the language model in a subfolder."""
    description = files.read_json(path := files.require(VLM_DESCRIPTION))
    check_format_version(description.get("format_version"), 1, path, CheckpointError)
    files.verify_manifest(VLM_DESCRIPTION, description)

    match description:
        case {"prompt_format": "smolvlm" | "kimi" | "plain", "untrained_projector": str() | None, "files": list(names)}:
            if all(isinstance(each, str) for each in names):
                return description
    raise CheckpointError(f"{path}: is damaged, since an entry is missing or invalid. Restore it, or save again.")


def _saved_files(folder: Path) -> set[Path]:
    """The files of the VLM that was saved in this folder, in either format."""
    names: list[str] = []
    with suppress(CheckpointError):
        files = CheckpointFiles(folder)
        names += [*files.read_json(files.require("config.json")).get("checksums", ()), "chat_template.jinja"]
        names += [*read_format_1_description(files)["files"], VLM_DESCRIPTION]
    return {path for name in names if (path := folder / name).is_file() and path.resolve().is_relative_to(folder)}


@contextmanager
def saving_vlm(folder: StrPath) -> Iterator[tuple[Path, Json]]:
    """Yields a folder for transformers to fill, and entries to add to its config.json, which then gets checksums."""
    check_save_folder(folder, for_vlm=True)
    folder, entries = expand_home(folder).resolve(), Json()
    earlier = _saved_files(folder)
    with atomic_folder(folder) as staged:
        yield staged, entries

        written = {folder / path.relative_to(staged) for path in staged.rglob("*")}
        config = CheckpointFiles(staged).read_json(staged / "config.json") | entries
        write_manifest(staged / "config.json", config, [*staged.glob("model*"), *staged.glob("generation_config.json")])
    for stale in earlier - written:  # transformers would still read an earlier chat template or weight file
        stale.unlink()
    with suppress(OSError):
        (folder / "language_model").rmdir()
