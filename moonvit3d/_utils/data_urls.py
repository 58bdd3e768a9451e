"""`data:` URLs, in which OpenAI's chat format carries media."""

import base64


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, name: str) -> bytes:
    """The content. Its declared type is ignored, since media are told apart by content."""
    header, _, payload = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError("it does not say ';base64,'")
        return base64.b64decode("".join(payload.split()), validate=True)  # the `base64` command wraps its lines
    except ValueError as error:
        raise ValueError(f"{name}: the data: URL is not base64 ({error}). Send data:video/mp4;base64,...") from error
