"""A description of an index."""

import os
from dataclasses import dataclass
from pathlib import Path

from moonvit3d.config import ModelIdentity
from moonvit3d.index.storage.catalog import Catalog
from moonvit3d.index.storage.header import HEADER, require_header
from moonvit3d.index.storage.parts import DamagedPartError, Part
from moonvit3d.index.storage.schema import FORMAT_VERSION
from moonvit3d.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class Info:
    format_version: int
    model: ModelIdentity
    sampling: Sampling
    paths: list[str]  # those that runs were given
    files: int
    rows: int
    parts: int
    size_bytes: int
    failures: dict[str, str]  # path -> cause, from all runs
    warnings: dict[str, tuple[str, ...]]
    missing: list[str]  # files that have rows, and cannot be found
    damaged_parts: list[str]


def read_info(folder: Path) -> Info:
    header = require_header(folder)
    catalog = Catalog(folder, header)
    try:
        catalog.versions.add(Part(folder / HEADER).version)
    except DamagedPartError:
        catalog.damaged.insert(0, HEADER)

    return Info(
        format_version=min(catalog.versions, default=FORMAT_VERSION),
        model=header.settings.model,
        sampling=header.settings.sampling,
        paths=list(header.roots),
        files=len(catalog.records),
        rows=sum(catalog.rows.values()),
        parts=len(catalog.rows),
        size_bytes=sum(path.stat().st_size for path in folder.glob("part-*.parquet")),
        failures={path: cause for path, cause in header.failures.items() if path not in catalog.records},
        warnings={path: record.warnings for path, record in catalog.records.items() if record.warnings},
        missing=[path for path in catalog.records if not os.path.exists(path)],  # noqa: PTH110 (never raises)
        damaged_parts=catalog.damaged,
    )
