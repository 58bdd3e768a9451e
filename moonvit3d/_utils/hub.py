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
HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
_FROM_AUTO_CLASSES = ("_from_auto", "trust_remote_code", "adapter_kwargs", "name_or_path", "use_safetensors")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """The hub's options among these. Any other that is set is refused, unless the Auto classes pass it themselves."""
    if unknown := [name for name, value in options.items() if value and name not in HUB_OPTIONS + _FROM_AUTO_CLASSES]:
        raise ValueError(f"A moonvit3d model does not load with the option {unknown[0]}. Leave it out.")
    return {name: options[name] for name in HUB_OPTIONS if name in options}


def _find_response(error: BaseException | None) -> Any:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def http_status(error: BaseException) -> int | None:
    return getattr(_find_response(error), "status_code", None)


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
            "is not a local folder, and the name matches no model on the hub that you may read. "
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
    """Hide transformers' progress bars, and its warnings about unused token ids. The hub's download bars stay."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda make_bar, args, options: make_bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def transformers_loading(name: str, location: Any, problem: str) -> Iterator[Any]:
    """Yield the location in a form that transformers accepts. Its errors, of any class, become CheckpointErrors."""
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


def load_strictly(loader: Any, name: str, location: Any, *, exact: bool = False, **options: Any) -> tuple[Any, Any]:
    """`from_pretrained`, but a missing tensor is an error instead of random, and no weight stays mapped to its file.

    With `exact`, tensors that the model has no place for are refused too. Returns the model and transformers' report.
    """
    with transformers_loading(name, location, "cannot be loaded") as at:
        model, report = loader.from_pretrained(at, output_loading_info=True, **options)
    for problem in ("missing", "mismatched", *(["unexpected"] if exact else [])):
        if keys := sorted(map(str, report[f"{problem}_keys"])):
            raise CheckpointError(f"{name}: tensors are {problem}, such as {keys[0]}. Download the checkpoint again.")

    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.is_floating_point():
            tensor.data = tensor.data.clone()
    return model, report


def load_language_model(source: StrPath, *, device: "torch.device", dtype: "torch.dtype") -> tuple[Any, Any]:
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
    from transformers import AutoModelForCausalLM

    options: dict[str, Any] = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False}
    model, _ = load_strictly(AutoModelForCausalLM, str(source), source, **options)
    return model.to(device), load_tokenizer(str(source), source)


def load_tokenizer(name: str, location: StrPath) -> Any:
    """From a hub id or a folder, without remote code. `name` is what an error calls it."""
    from transformers import AutoTokenizer

    with transformers_loading(name, location, "its tokenizer cannot be loaded") as at:
        return AutoTokenizer.from_pretrained(at, trust_remote_code=False)
