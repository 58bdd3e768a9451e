"""Embeds a data set into a folder: an `Embedding` file for each input, and one matrix of their vectors.

An embedding's name holds a hash of its input's content, and the file appears whole or not at all. So the files alone
show what is done, wherever a run was killed. The manifest adds the settings, and saves a rerun from hashing again.
"""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from moonvit3d._utils.atomic import atomic_file, exclusive_folder
from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.console import printable, progress_bar
from moonvit3d._utils.files import StrPath, check_output_file, expand_home
from moonvit3d._utils.spreadsheets import write_spreadsheet
from moonvit3d._utils.tensor_files import open_tensors
from moonvit3d.config import ModelIdentity
from moonvit3d.errors import MediaError
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.labels import Listing, read_listing
from moonvit3d.media import isolated_decoding
from moonvit3d.media.files import READABLE_SUFFIXES, find_media, open_path, translating_os_errors
from moonvit3d.sampling import Sampling

FORMAT, FORMAT_VERSION = "moonvit3d.dataset", 1
_MANIFEST, _MATRIX, _TABLE, _EMBEDDINGS = "dataset.json", "vectors.npy", "vectors.csv", "embeddings"
_OWN_COLUMNS = "row", "path", "embedding"
_LIST_SUFFIXES = ".csv", ".tsv", ".txt"
OTHER_FORMATS = frozenset(  # an output with one of these suffixes would not be what its name says
    {*READABLE_SUFFIXES, *_LIST_SUFFIXES, ".json", ".jsonl", ".xlsx", ".parquet", ".arrow", ".feather", ".zip"}
    | {".npz", ".pt", ".pth", ".pkl", ".pickle", ".h5", ".hdf5", ".mat", ".onnx"}
)


@dataclass(frozen=True)
class DatasetReport:
    """What a run did.

    Attributes:
        matrix: The path of `vectors.npy`.
        rows: How many rows the matrix has. A file that a CSV lists several times has a row for each.
        embedded: Files that this run embedded.
        unchanged: Files whose embedding was there already.
        failures: The cause for each input that has no row.
        passed_over: How many files in the folders are of other types, by suffix.
    """

    matrix: Path
    rows: int
    embedded: int
    unchanged: int
    failures: list[str]
    passed_over: dict[str, int]

    def __str__(self) -> str:
        counts = f"{self.embedded:,} embedded, {self.unchanged:,} unchanged, {len(self.failures):,} failed"
        lines = [f"{counts}; {self.rows:,} rows in {self.matrix}"]
        if others := [f"{count:,} {suffix or 'without a suffix'}" for suffix, count in self.passed_over.items()]:
            lines.append(f"Passed over {sum(self.passed_over.values()):,} of other types: {', '.join(others[:10])}")
        return "\n".join(map(printable, lines))


class _Input(NamedTuple):
    stamp: tuple[int, int]  # size and modification time in ns, from before it was hashed
    digest: str
    name: str  # of its embedding


class _Settings(NamedTuple):
    model: ModelIdentity
    dtype: str
    sampling: Sampling
    tokens: bool

    def __str__(self) -> str:
        kept = "with" if self.tokens else "without"
        return f"{self.model} in {self.model.quantize or self.dtype}, {self.sampling}, {kept} tokens"

    def matches(self, other: "_Settings") -> bool:
        """The model is compared by its fingerprint, since it may have moved."""
        ours, theirs = ((each.model.fingerprint, each.model.quantize, *each[1:]) for each in (self, other))
        return ours == theirs


def embed_dataset(
    inputs: StrPath | Iterable[StrPath] | Listing,
    folder: StrPath,
    encoder: Encoder,
    sampling: Sampling | None = None,
    *,
    tokens: bool = True,
    progress: bool = False,
) -> DatasetReport:
    """Write an `Embedding` for each input, and `vectors.npy` and `vectors.csv` with a row for each.

    Args:
        inputs: Files and folders, or one CSV file with a `path` column.
        folder: It is created if need be. Embeddings that an earlier run left there are not made again.
        encoder: The model.
        sampling: Which frames to use, and how large.
        tokens: Whether the embeddings keep the tokens as well as the vectors.
        progress: Show progress bars on stderr.

    Returns:
        What was done. An input that cannot be read, or a folder without images or videos, is named in `failures`.

    Raises:
        ValueError: There is no input, the folder was made with other settings, or another run is writing to it.
        OSError: The folder cannot be written. What was finished is kept.
    """
    listing = inputs if isinstance(inputs, Listing) else list_inputs(inputs, folder)
    if not isinstance(encoder, Encoder):
        raise ValueError(f"encoder must be an Encoder, not {encoder!r}. To load one, use Encoder.from_pretrained.")
    folder, model = expand_home(folder), encoder.model
    sampling = encoder.resolve(sampling).over(Sampling(frames_apart=False))  # the manifest always states it
    settings = _Settings(model.identity, str(model.dtype).removeprefix("torch."), sampling, tokens)
    with exclusive_folder(folder), isolated_decoding():
        known = _read_manifest(folder, settings)
        files, failures = _identify([path for path, _ in listing.rows], known, progress)
        _write_manifest(folder, settings, known | files)
        for outdated in {each.name for each in known.values()} - {each.name for each in (known | files).values()}:
            (folder / _EMBEDDINGS / Path(outdated).name).unlink(missing_ok=True)

        pending = {path: each for path, each in files.items() if not _is_intact(folder / _EMBEDDINGS / each.name)}
        with exclusive_folder(folder / _EMBEDDINGS):  # which clears what a killed run left half written
            failed = _embed(pending, folder, encoder, settings, progress)
        names = {path: each.name for path, each in files.items() if path not in failed}
        rows = _write_vectors(folder, listing, names, encoder.config.vector_size)
    causes = [*listing.problems, *failures, *failed.values()]
    embedded, unchanged = len(pending) - len(failed), len(files) - len(pending)
    return DatasetReport(folder / _MATRIX, rows, embedded, unchanged, causes, listing.passed_over)


def is_dataset(inputs: Sequence[str], output: str) -> bool:
    """A single image or video is a data set only if the output ends in a slash, or already holds a data set."""
    is_for_dataset = output.endswith(("/", os.sep)) or (expand_home(output) / _MANIFEST).exists()
    return is_for_dataset or len(inputs) > 1 or _is_list(inputs[0]) or expand_home(inputs[0]).is_dir()


def list_inputs(inputs: StrPath | Iterable[StrPath], folder: StrPath) -> Listing:
    """The files to embed into `folder`, in order. Raises a ValueError if there are none, or the folder is unfit."""
    given = _paths(inputs)
    lists, folder = list(filter(_is_list, given)), expand_home(folder)
    if folder.suffix.lower() in {".npy", ".safetensors", *OTHER_FORMATS} and not folder.exists():
        raise ValueError(f"{folder}: a data set is written as a folder, with {_MATRIX} in it. Give a folder's name.")
    for name in (_MATRIX, _TABLE, _EMBEDDINGS):
        if (folder / name).exists() and not (folder / _MANIFEST).exists():
            raise ValueError(f"{folder}: holds {name}, but no {_MANIFEST} to show what made it. Use another folder.")
    check_output_file(folder / _TABLE, inputs=lists)
    if lists and len(given) > 1:
        raise ValueError(f"{lists[0]}: a list of files must be the only input. Add the others to it.")
    return read_listing(lists[0]) if lists else _find_files(given, folder)


def _paths(inputs: Any) -> list[Path]:
    if hasattr(inputs, "columns"):  # iterating over a data frame would give its columns' names
        raise ValueError("embed_dataset takes paths, not a table. Pass its column of paths, or save it as a CSV file.")
    items = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if others := [type(each).__name__ for each in items if not isinstance(each, str | os.PathLike)]:
        raise ValueError(f"embed_dataset takes paths, not a {others[0]}. For frames in memory, use Encoder.encode.")
    return list(map(expand_home, items))


def _find_files(given: list[Path], folder: Path) -> Listing:
    roots = [str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name) for path in given]
    own = {str(folder.resolve() / name) for name in (_MANIFEST, _MATRIX, _TABLE, _EMBEDDINGS)}
    found = find_media(roots, lambda _path, real: real in own)
    if not found.files:
        cause = f"Found no image or video in {', '.join(map(str, given)) or 'an empty list'}. Check the path."
        raise ValueError(next(iter(found.failures.values()), cause))
    if not any(map(os.path.lexists, found.files)):
        raise ValueError(f"{found.files[0]}: no such file or folder. Check the path.")
    for root in roots if len(roots) > 1 else ():
        if not find_media([root]).files:  # searched again, since its files may be listed under another root
            found.failures.setdefault(root, f"{root}: holds no image or video. If it is a drive, is it mounted?")
    rows = [(path, list[str]()) for path in found.files]
    return Listing([], rows, list(found.failures.values()), dict(found.passed_over.most_common()))


def _is_list(path: StrPath) -> bool:
    return Path(path).suffix.lower() in _LIST_SUFFIXES and not expand_home(path).is_dir()


def _read_manifest(folder: Path, settings: _Settings) -> dict[str, _Input]:
    """The inputs of earlier runs. Other settings are refused, unless those runs embedded nothing."""
    if not (path := folder / _MANIFEST).exists():
        return {}
    unreadable = ValueError(f"{path}: is damaged, or was not written by `moonvit3d embed`. Use another folder.")
    try:
        saved = json.loads(path.read_bytes())
    except ValueError as error:
        raise unreadable from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise unreadable
    check_format_version(saved.get("format_version"), FORMAT_VERSION, path)
    try:
        model, sampling = ModelIdentity(**saved["model"]), Sampling.from_stored(saved["sampling"])
        stored = _Settings(model, saved["dtype"], sampling, saved["tokens"])
        known = {
            file: _Input((size, time), digest, name) for file, (size, time, digest, name) in saved["files"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise unreadable from error
    if not stored.matches(settings) and any((folder / _EMBEDDINGS).glob("*.safetensors")):
        raise ValueError(
            f"{folder}: was made by {stored}; this run has {settings}. Use the same options, or another folder."
        )
    return known


def _write_manifest(folder: Path, settings: _Settings, files: Mapping[str, _Input]) -> None:
    values: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION, **settings._asdict()}
    values |= {"model": asdict(settings.model), "sampling": settings.sampling.to_dict()}
    values["files"] = {path: (*each.stamp, each.digest, each.name) for path, each in files.items()}
    with atomic_file(folder / _MANIFEST) as staged, staged.open("w", encoding="ascii") as file:
        json.dump(values, file)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _identify(paths: Sequence[str], known: Mapping[str, _Input], progress: bool) -> tuple[dict[str, _Input], list[str]]:
    """Each file that can be read, and the cause for each that cannot. Only new and touched ones are hashed."""
    files, failures, namesakes, distinct = {}, [], Counter[str](), dict.fromkeys(paths)
    with progress_bar("Comparing", len(distinct), show=progress) as advance:
        for path in distinct:
            advance(1)
            stamp = _stamp(path)
            try:
                digest = known[path].digest if path in known and known[path].stamp == stamp else _digest(path)
            except MediaError as error:
                failures.append(str(error))
                continue
            # Any file system takes this name. Copies are numbered, also if their names differ only in case.
            stem = re.sub(r"[^\w-]", "_", Path(path).stem)[:50] + f"-{digest}"
            namesakes[stem.casefold()] += 1
            number = f"-{count}" if (count := namesakes[stem.casefold()]) > 1 else ""
            files[path] = _Input(stamp or (0, 0), digest, f"{stem}{number}.safetensors")
    return files, failures


def _digest(path: str) -> str:
    with translating_os_errors(path), open_path(path) as file:
        return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()[:16]


def _is_intact(embedding: Path) -> bool:
    try:
        Embedding.load(embedding)
    except ValueError:
        return False
    return True


def _embed(
    pending: Mapping[str, _Input], folder: Path, encoder: Encoder, settings: _Settings, progress: bool
) -> dict[str, str]:
    """Saves each embedding as soon as it is made. Gives the cause for each file that failed."""
    jobs, failed = [Job(path, settings.sampling, keep_tokens=settings.tokens) for path in pending], {}
    with progress_bar("Embedding", len(jobs), show=progress and bool(jobs)) as advance:
        results = embed_each(
            encoder.model, jobs, decoder=encoder.decoder, workers=encoder.workers, advance=advance, count_inputs=True
        )
        with closing(results):
            for (path, each), result in zip(pending.items(), results, strict=True):
                if result.embedding is None:
                    failed[path] = str(result.error)
                elif _stamp(path) != each.stamp:
                    failed[path] = f"{path}: changed during the run. Run the command again."
                else:
                    result.embedding.save(folder / _EMBEDDINGS / each.name)
    return failed


def _write_vectors(folder: Path, listing: Listing, names: Mapping[str, str], width: int) -> int:
    """The matrix is written a row at a time, so that it is never in memory. Gives the number of rows."""
    rows = [row for row in listing.rows if row[0] in names]
    with atomic_file(folder / _MATRIX) as staged, staged.open("wb") as file:
        layout = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), width)}
        np.lib.format.write_array_header_1_0(file, layout)
        for path, _ in rows:
            with open_tensors(folder / _EMBEDDINGS / names[path]) as tensors:
                file.write(tensors.get_tensor("vector").numpy().astype("<f4").tobytes())
        (folder / _TABLE).unlink(missing_ok=True)  # a kill must not leave the old table beside the new matrix

    header = [*_OWN_COLUMNS, *(f"input_{name}" if name in _OWN_COLUMNS else name for name in listing.columns)]
    lines = ((row, path, f"{_EMBEDDINGS}/{names[path]}", *cells) for row, (path, cells) in enumerate(rows))
    write_spreadsheet(folder / _TABLE, chain([header], lines))
    return len(rows)
