"""The texts that users give, and the `data:` URLs among them."""

import base64
import io
import re
from collections.abc import Iterable

_DATA_URL_PIECE = 2**18  # characters


def is_unicode(text: str) -> bool:
    """False for what came from bytes that were not UTF-8, which Python keeps as lone surrogates."""
    return text.isascii() or re.search("[\ud800-\udfff]", text) is None


def fill_template(template: str | None, texts: Iterable[str]) -> list[str]:
    """Puts each text at the template's `{}`, unless it has the template's form already."""
    template = template or "{}"
    before, _, after = template.lower().partition("{}")
    return [
        text if text.lower().startswith(before) and text.lower().endswith(after) else template.replace("{}", text)
        for text in texts
    ]


def require_unicode(text: str) -> None:
    if not is_unicode(text):
        raise ValueError(f"The text {text[:40]!r} is not valid Unicode. Pass it as UTF-8.")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, name: str) -> bytes:
    """The URL's content. Its declared type is ignored, since media are recognised by their content.

    It is decoded in pieces, so that bad base64 is refused early, and other threads are not held up.
    """
    start, content, rest = url.find(",", 0, _DATA_URL_PIECE) + 1, io.BytesIO(), ""
    try:
        if not url[:start].lower().endswith(";base64,"):
            raise ValueError("it does not say ';base64,'")
        for first in range(start, len(url), _DATA_URL_PIECE):
            piece = rest + "".join(url[first : first + _DATA_URL_PIECE].split())  # the `base64` command wraps its lines
            whole = len(piece) // 4 * 4
            content.write(base64.b64decode(piece[:whole], validate=True))
            rest = piece[whole:]
        content.write(base64.b64decode(rest, validate=True))
    except ValueError as error:
        raise ValueError(f"{name}: the data: URL is not base64 ({error}). Send data:video/mp4;base64,...") from error
    return content.getvalue()
