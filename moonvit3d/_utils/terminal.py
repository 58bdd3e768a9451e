"""Makes names safe to print. A file's name can hold escape sequences, which a terminal would obey."""

import json
import re

# C0 and C1 controls, line separators, overrides of the writing direction, and bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""With each control character spelled out, as in `\x1b`."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(value: object) -> str:
    """On one line. Letters of every script stay as they are, and it parses back to the same value."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))
