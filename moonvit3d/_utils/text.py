"""The texts that users give."""

import re
from collections.abc import Iterable


def is_unicode(text: str) -> bool:
    """False for what came from bytes that were not UTF-8, which Python keeps as lone surrogates."""
    return re.search("[\ud800-\udfff]", text) is None


def fill_template(template: str, texts: Iterable[str]) -> list[str]:
    """Puts each text at the template's `{}`, unless it has the template's form already."""
    before, _, after = template.lower().partition("{}")
    return [
        text if text.lower().startswith(before) and text.lower().endswith(after) else template.replace("{}", text)
        for text in texts
    ]


def require_unicode(text: str) -> None:
    if not is_unicode(text):
        raise ValueError(f"The text {text[:40]!r} is not valid Unicode. Pass it as UTF-8.")
