"""Capture dates in the files that Google Takeout and photo editors put beside a photo or video."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from moonvit3d.media.headers.dates import xmp_date

_MAX_BYTES = 2**20
_SUPPLEMENT = ".supplemental-metadata"
_TAKEOUT_NAME_LENGTH = 46  # Takeout cuts a sidecar's name here, before it adds a copy's number and ".json"
_EDITED = "edited|effects|bearbeitet|modifié|modifie\u0301|editado|editada|modificato|bewerkt|edytowane|編集済み"
_STEM = re.compile(rf"(?P<original>.*?)(?:-(?:{_EDITED}))?(?P<copy>\(\d+\))?", re.DOTALL | re.IGNORECASE)
_MOTION_SUFFIXES = (".mp4", ".mov")  # the video of a Live Photo shares the sidecar of its still
_STILL_SUFFIXES = (".HEIC", ".heic", ".JPG", ".jpg")


def sidecar_date(path: Path) -> datetime | None:
    """An XMP sidecar keeps the camera's clock. Takeout gives only UTC. A faulty sidecar is passed over."""
    for name in (f"{base}.{suffix}" for base in (path.name, path.stem) for suffix in ("xmp", "XMP")):
        if date := xmp_date(_read(path.parent / name).replace(b"\0", b"")):  # it may be in UTF-16
            return date
    for name in dict.fromkeys(_takeout_names(path)):
        if content := _read(path.parent / name):
            with suppress(ValueError, LookupError, TypeError, OverflowError, OSError, RecursionError):
                if seconds := int(json.loads(content)["photoTakenTime"]["timestamp"]):
                    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)  # it may be negative
    return None


def _takeout_names(path: Path) -> Iterator[str]:
    """The likeliest first. The sidecar of `a(1).jpg` is `a.jpg(1).json`, and `a-edited.jpg` shares that of `a.jpg`."""
    match = _STEM.fullmatch(path.stem)
    assert match
    for stem, copy in ((path.stem, ""), (match["original"], match["copy"] or "")):
        for length in reversed(range(len(_SUPPLEMENT) + 1)):
            yield f"{stem}{path.suffix}{_SUPPLEMENT[:length]}{copy}.json"
        stills = _STILL_SUFFIXES if path.suffix.lower() in _MOTION_SUFFIXES else ()
        for suffix in (path.suffix, "", *stills):
            for supplement in (_SUPPLEMENT, ""):
                yield f"{(stem + suffix + supplement)[:_TAKEOUT_NAME_LENGTH]}{copy}.json"


def _read(path: Path) -> bytes:
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a name that is too long)
        with suppress(OSError), path.open("rb") as file:
            return file.read(_MAX_BYTES)
    return b""
