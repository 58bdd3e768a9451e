"""Loading transformers' models as strictly, and as quietly, as our own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def load_strictly(model_class: Any, name: str, location: Any, **options: Any) -> Any:
    """`from_pretrained`, which on its own fills missing tensors with random values and carries on."""
    try:
        with quiet_transformers():
            model, report = model_class.from_pretrained(location, output_loading_info=True, **options)
    except Exception as error:  # it raises OSError, ValueError, RuntimeError or safetensors' own, by cause
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name}: cannot be loaded ({reason}). Check the name, or pass a local folder."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{name}: tensors are missing, such as {missing[0]}. Download the checkpoint again.")
    return model.eval()
