"""Opens a part of any format version as one of today's. No other module knows what earlier releases stored."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.files import when_free
from moonvit3d.index import parts
from moonvit3d.index.locations import check_globs
from moonvit3d.index.parts import DECODING_ERRORS, Entry, IndexSettings, Part, Record, Stamp
from moonvit3d.sampling import RETIRED_OPTIONS, Sampling

_UNVERIFIED = Record(Stamp(-1, -1), outdated_rows=True)  # no file has this stamp, so the file is embedded again


def load_part(path: Path) -> Part:
    content, parquet, metadata = when_free(path.read_bytes), None, dict[bytes, bytes]()
    # pyarrow refuses a file whose second copy of the metadata is damaged, so the next try hides that copy's key.
    for hidden in (b"", b"ARROW:schema"):
        with suppress(*DECODING_ERRORS):
            parquet = pq.ParquetFile(pa.BufferReader(content.replace(hidden, hidden.lower()) if hidden else content))
            metadata = parquet.metadata.metadata or {}
            break
    text = metadata.get(b"format_version", b"")
    if version := int(text) if text.isdigit() else 0:  # 0 if it is damaged
        check_format_version(version, parts.FORMAT_VERSION, path)
    if version < 3 and not parts.find_checksum(content):
        return _Version1Or2(path, version or 2, content, parquet, metadata)
    if version == 4 or b"outdated" in metadata:
        return Part(path, 4, content, parquet, metadata)
    return _Version3(path, 3, content, parquet, metadata)


def _with_method(values: dict[str, Any], *, outdated: bool) -> dict[str, Any]:
    """These releases ran with joint attention unless they stored `frames_apart`."""
    options = {"frames_apart": False} | values["sampling"]
    outdated = outdated or any(map(options.get, RETIRED_OPTIONS))
    if options.get("pool_time_first") and not options["frames_apart"]:
        del options["frames_apart"]  # it came with that method, and was no choice of the user's
    return values | {"sampling": Sampling.from_stored(options).to_dict(), "outdated": outdated}


class _Version3(Part):
    """Like today's, with shorter records, no checks for a search, and pages of at most 1 MiB."""

    def _read_values(self) -> dict[str, Any]:
        return _with_method(super()._read_values(), outdated=False)

    def has_plain_vectors(self, width: int) -> bool:
        return self.is_intact and 4 * width * parts.ROW_GROUP_ROWS < 2**20

    def _seed(self, settings: IndexSettings) -> str:
        options = json.loads(self._metadata[b"sampling"])
        return json.dumps([settings.model.fingerprint, options, settings.width], sort_keys=True)

    def _record(self, fields: list[Any]) -> Record:
        record = Record.from_json(*fields)
        outdated = any(f'"{name}": true'.encode() in self._metadata[b"sampling"] for name in RETIRED_OPTIONS)
        return record._replace(captured=record.captured or "", outdated_rows=outdated, outdated_date=True)


class _Version1Or2(Part):
    """Neither has a checksum. Version 1 knows a file only by its size and time, and always pooled time first.

    Version 2 adds one CRC of all rows, and a copy of the rows and the metadata before the first page.
    """

    def _copy(self) -> pa.RecordBatchStreamReader:
        return pa.ipc.open_stream(pa.py_buffer(self.content)[64:])

    def _read_values(self) -> dict[str, Any]:
        has_copy = self.content[4:19] == b"moonvit3d.arrow"
        if has_copy and not self._copy().schema.metadata.items() <= self._metadata.items():
            return {}
        names = self._metadata.keys() & {b"model", b"sampling", b"location", b"parts", b"failures"}
        values = {name.decode(): json.loads(self._metadata[name]) for name in names} | _roots(self._metadata)
        values["width"] = self._parquet.schema_arrow.field("embedding").type.list_size
        if self.version == 1:
            values["sampling"]["pool_time_first"] = True
        return _with_method(values, outdated=True)

    def doubtful_values(self) -> Iterator[dict[str, Any]]:
        for is_copy in (False, True):
            with suppress(*DECODING_ERRORS):
                yield _roots(self._copy().schema.metadata if is_copy else self._metadata)

    def named_files(self) -> list[str]:
        return list(self._records())

    def _records(self) -> dict[str, Record]:
        with suppress(*DECODING_ERRORS):
            files = json.loads(self._metadata[b"files"]).items()
            return {name: Record.from_json(*fields)._replace(outdated_rows=True) for name, fields in files}
        return {}

    def read(self, settings: IndexSettings) -> tuple[dict[str, Entry], bool]:
        records, best = self._records(), dict[str, Entry]()
        for is_copy in (False, True):
            with suppress(*DECODING_ERRORS):
                table = self._copy().read_all() if is_copy else self._parquet.read(use_threads=False)
                paths, groups = table["path"].to_pylist(), parts.to_numpy(table["group"])
                rows = parts.to_rows(table, settings.width)
                with np.errstate(all="ignore"):
                    is_unit = np.abs(np.einsum("nd,nd->n", rows.vectors, rows.vectors) - 1) < 1e-4
                firsts = [row for row, name in enumerate(paths) if row == 0 or name != paths[row - 1]]
                entries = {
                    paths[first]: Entry(records.get(paths[first], _UNVERIFIED), rows.cut(first, stop))
                    for first, stop in pairwise([*firsts, len(paths)])
                    if is_unit[first:stop].all() and (groups[first:stop] == np.arange(stop - first)).all()
                }
                crc = b"%d" % parts.crc32(["\0".join(paths), groups, *rows])
                if len(entries) == len(firsts) and (self.version == 1 or crc == self._metadata.get(b"rows_crc32")):
                    return entries, True
                best = max(best, entries, key=len)
        # These rows are plausible but cannot be verified. They serve until their files are embedded again.
        return {name: Entry(_UNVERIFIED, entry.rows) for name, entry in best.items()}, False


def _roots(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """Version 2 stored exclusions for each root. They kept new files out, and erased no rows."""
    roots = json.loads(metadata.get(b"roots", b"{}"))
    globs = check_globs("exclude", [glob for own in roots.values() for glob in own])
    return {"roots": list(roots), "exclusions": dict.fromkeys(globs, False)}
