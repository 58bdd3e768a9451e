"""Text that came from bytes which were not UTF-8. Python keeps such bytes as lone surrogates."""

import re


def is_unicode(text: str) -> bool:
    return re.search("[\ud800-\udfff]", text) is None


def require_unicode(text: str) -> None:
    if not is_unicode(text):
        raise ValueError(f"The text {text[:40]!r} is not valid Unicode. Pass it as UTF-8.")
