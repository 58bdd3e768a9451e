"""Loading transformers' models as strictly, and as quietly, as our own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from moonvit3d._utils.hub_errors import explain_refusal
from moonvit3d._utils.paths import StrPath, expand_home, utf8_path
from moonvit3d.errors import CheckpointError


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Released configs hold unused token ids that transformers warns about, and nobody can act on."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(name: str, location: Any, problem: str) -> Iterator[Any]:
    """Yields the location as transformers can take it. By cause it raises any class, down to a bare Exception."""
    is_folder = location is not None and expand_home(location).is_dir()
    try:
        with quiet_transformers(), utf8_path(expand_home(location)) if is_folder else nullcontext(location) as at:
            yield at
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        cause = explain_refusal(error) or f"{problem} ({reason}). Check the name, and that its files are whole."
        raise CheckpointError(f"{name}: {cause}") from error


def load_strictly(
    model_class: Any, name: str, location: Any, device: torch.device | None = None, **options: Any
) -> Any:
    """`from_pretrained`, which on its own fills missing tensors with random values and stays mapped to its files."""
    with _loading(name, location, "cannot be loaded") as at:
        model, report = model_class.from_pretrained(at, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{name}: tensors are missing, such as {missing[0]}. Download the checkpoint again.")

    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.to(device or tensor.device, copy=True)
    return model.eval()


def load_tokenizer(name: str, location: StrPath) -> Any:
    """From a hub id or a folder, without remote code. `name` is what an error calls it."""
    from transformers import AutoTokenizer

    with _loading(name, location, "its tokenizer cannot be loaded") as at:
        return AutoTokenizer.from_pretrained(at, trust_remote_code=False)
