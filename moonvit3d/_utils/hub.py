"""Why the hub refused a request, and loading transformers' models as strictly and quietly as our own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import FileMetadataError

from moonvit3d._utils.files import StrPath, expand_home, utf8_path
from moonvit3d.errors import CheckpointError

if TYPE_CHECKING:
    import torch

USE_A_FOLDER = "or download the model elsewhere and pass its local folder"


def _find_response(error: BaseException | None) -> Any:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def is_not_found(error: BaseException) -> bool:
    """A mirror answers a plain 404 for a file that a model does not have, without the hub's error code."""
    return getattr(_find_response(error), "status_code", None) == 404


def explain_refusal(error: BaseException) -> str | None:
    """The cause and the remedy, to follow the model's name. None if no HTTP answer led to the error."""
    if isinstance(cause := error.__cause__ or error, FileMetadataError):
        return (
            "the hub or its mirror answers without the X-Repo-Commit and ETag headers, which say what version a file "
            f"is ({str(cause).partition(', so')[0].rstrip('.')}). Check HF_ENDPOINT and any proxy, {USE_A_FOLDER}."
        )
    if (response := _find_response(error)) is None:
        return None
    status, code = response.status_code, response.headers.get("X-Error-Code")
    message = response.headers.get("X-Error-Message", "").rstrip(".")
    answer = f"HTTP {status}: {message}" if message else f"HTTP {status}"

    if code == "GatedRepo" and status == 401:
        return f"is gated ({answer}). Accept its terms on its hub page, and run `hf auth login`."
    if code == "GatedRepo":
        return f"is gated, and your account has no access yet ({answer}). Accept its terms on its hub page."
    if status == 401 and code != "RepoNotFound" and "authorization" in response.request.headers:
        return f"the hub rejects your token ({answer}). Replace or unset HF_TOKEN, or run `hf auth login` again."
    if status == 401 or code == "RepoNotFound":
        return (
            "is no folder here, and no model on the hub that you may read. "
            "Check the name; for a private model, run `hf auth login`."
        )
    if status == 403:
        return f"access is forbidden ({answer}). Check your token's permissions, and any proxy on the way."
    if status == 429:
        return f"the hub's rate limit is reached ({answer}). Wait and retry; logging in raises the limit."
    if status >= 500:
        return f"the hub is unavailable ({answer}). Retry later, {USE_A_FOLDER}."
    return f"the hub refused the request ({answer}). Check the name, {USE_A_FOLDER}."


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
    model_class: Any, name: str, location: Any, device: "torch.device | None" = None, **options: Any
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
