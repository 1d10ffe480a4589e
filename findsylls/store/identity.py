"""What identifies an item in a store: its content, its location and its corpus's id."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import xxhash

from findsylls import InputError
from findsylls.data.discovery import escape_invalid_unicode
from findsylls.data.item import AudioItem
from findsylls.io.text import check_regular_file

Span = tuple[float, float | None, int | None]  # start, end and channel
WHOLE_FILE: Span = (0.0, None, None)


class Identity(NamedTuple):
    """Of an input or of a row. The first four fields are columns of a shard, and the rest one column of JSON."""

    id: str
    file: str
    offset: float | None
    stamp: str  # "file:SIZE:MTIME[:SPAN]" or "audio:CRC"; while it is unchanged, a file is not hashed again
    digest: str = ""  # of the whole source; empty if that is unreadable, and in a row of format 1 or 2
    span: Span = WHOLE_FILE
    origin: str = ""  # the manifest or archive that lists the item
    corpus_id: str | None = None
    position: str | None = None  # the generated id of an item of an archive or data set that states none
    columns_digest: str = ""
    legacy_id: str | None = None  # a row's id in format 2, if it was repeated and had to change

    @property
    def content(self) -> tuple[str, Span] | None:
        """Equal content gives equal model outputs."""
        return (self.digest, self.span) if self.digest else None

    @property
    def is_in_memory(self) -> bool:
        """If true, `file` is not a path."""
        return not self.origin and (self.corpus_id is not None or self.position is not None)

    @property
    def file_name(self) -> str:
        return self.file.rpartition(os.sep)[2]

    @property
    def segment_id(self) -> str | None:
        """Formats 1 and 2 identify a row by `file` and this."""
        return None if self.offset is None else self.legacy_id or self.id

    def get_legacy_keys(self) -> list[Hashable]:
        """A row without a digest has the content of an input if they share one of these keys."""
        keys: list[Hashable] = [(self.file, self.segment_id, self.stamp)]
        if self.offset is None:  # a data set's item had its id as `file`
            keys.append((self.legacy_id or self.id, None, self.stamp))
        if re.match(r"file:\d+:\d+(?<!0{9})\b", self.stamp):  # whole seconds, as from tar, are shared by many files
            keys.append((self.file_name, self.segment_id, self.stamp))
        return keys

    def to_json(self) -> str:
        return json.dumps(self[4:], separators=(",", ":"))


def parse_identity(row_id: str, file: str, offset: float | None, stamp: str, text: str | None) -> Identity:
    """Build a row's identity from its columns. In formats 1 and 2 `text` is null, and the rest is inferred."""
    if text is not None:
        digest, span, *fields = json.loads(text)
        return Identity(row_id, file, offset, stamp, digest, tuple(span), *fields)
    identity, corpus_id = Identity(row_id, file, offset, stamp), re.sub(r"#\d+$", "", row_id)
    if offset is None:
        return identity if stamp.startswith("file:") else identity._replace(corpus_id=corpus_id)
    _, end, channel = (None if field == "None" else field for field in stamp.split(":")[3:] or ["None"] * 3)
    span = offset, None if end is None else float(end), None if channel is None else int(channel)
    identity, suffix = identity._replace(span=span, origin=file), corpus_id.removeprefix(PurePath(file).stem)
    if re.fullmatch(r"/\d+", suffix):
        return identity._replace(position=row_id)
    return identity if re.fullmatch(r"-\d+\.\d{3}-(end|\d+\.\d{3})", suffix) else identity._replace(corpus_id=corpus_id)


def identify_item(item: AudioItem, digest: str, stamp: str, origin: str = "", is_indexed: bool = False) -> Identity:
    """`is_indexed` says that the item's id, unless its corpus states one, comes from its position."""
    corpus_id = None if item.corpus_id is None else escape_invalid_unicode(item.corpus_id)
    position = item.id if is_indexed and corpus_id is None else None
    span = item.start or 0.0, item.end, item.channel
    return Identity(item.id or item.file, item.file, item.start, stamp, digest, span, origin, corpus_id, position)


def identify_in_memory_item(item: AudioItem) -> Identity:
    data: Any = item.source if isinstance(item.source, bytes) else memoryview(item.source)  # type: ignore[arg-type]
    stamp = f"audio:{zlib.crc32(data):08x}{format_span(item)}"
    identity = identify_item(item, hash_in_memory_source(item), stamp, is_indexed=True)
    return identity._replace(file=identity.corpus_id or item.file)  # a repeated id's suffix depends on the order


def hash_in_memory_source(item: AudioItem) -> str:
    if isinstance(item.source, bytes):
        return xxhash.xxh3_128_hexdigest(item.source)
    return xxhash.xxh3_128_hexdigest(item.source, seed=item.sample_rate)  # type: ignore[arg-type]


def hash_file(path: Path) -> str:
    """Raises `InputError` if the file is unreadable."""
    check_regular_file(path)
    try:
        with path.open("rb", buffering=0) as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def get_file_stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "file:"  # reading it fails too, and reports the cause
    return f"file:{status.st_size}:{status.st_mtime_ns}"


def format_span(item: AudioItem) -> str:
    """The suffix of a segment's stamp."""
    return "" if item.start is None and item.channel is None else f":{item.start}:{item.end}:{item.channel}"


def select_columns(metadata: Mapping[str, Any] | None, names: Sequence[str]) -> dict[str, Any]:
    """The item's values of the columns `names`, each a scalar or JSON text. A table's header is read in lower case."""
    row = metadata or {}
    return {name: _to_scalar(row[key]) for name in names for key in (name.lower(), name) if key in row}


def hash_columns(columns: Mapping[str, Any]) -> str:
    """A store may widen a column's type, so its own values cannot be compared with a corpus's."""
    return xxhash.xxh3_64_hexdigest(json.dumps(columns).encode()) if columns else ""


def _to_scalar(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # tensors, arrays and NumPy scalars
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return value
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_to_json_value)
    except (TypeError, ValueError):  # keys that JSON does not allow, or a cycle
        text = str(value)
    return escape_invalid_unicode(text)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
