"""Why the hub refused a request. Its client wraps most refusals in an error about the connection."""

from typing import Any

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
