"""The paths that an index is given, and the images and videos under them."""

import os
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path, PurePath

from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d.media.files import Found, find_media


def absolute(path: StrPath) -> Path:
    """Links stay as they are named."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def lies_under(path: str, folders: Container[str]) -> bool:
    """Whether `path` is one of these, or is inside one."""
    return path in folders or any(str(parent) in folders for parent in PurePath(path).parents)


def check_globs(exclude: str | Iterable[str]) -> list[str]:
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    if bad := [pattern for pattern in patterns if not isinstance(pattern, str) or not PurePath(pattern).parts]:
        raise ValueError(f"exclude takes globs, such as '*.gif' or 'drafts', not {bad[0]!r}.")
    return [str(absolute(glob)) if glob.startswith(("../", "~/")) else glob for glob in patterns]


def check_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    roots = [absolute(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if absent := [root for root in roots if not root.exists()]:
        raise ValueError(f"{absent[0]}: no such file or folder. Check the path; the index was not changed.")
    return list(map(str, roots))


def discover(roots: Mapping[str, Sequence[str]], index_folder: Path) -> Found:
    parts = os.path.realpath(index_folder / "part-")
    return find_media(
        roots, is_hidden=lambda real: real.startswith(parts) and real.endswith(".parquet"), refusal=_refuse_name
    )


def _refuse_name(path: str) -> tuple[str, str] | None:
    if (printable := os.fsencode(path).decode(errors="backslashreplace")) == path:
        return None
    return printable, f"{printable}: the name is not UTF-8, which Parquet needs. Rename it."
