"""Readers of manifests: plain text, CSV, JSON, Parquet, and the formats of fairseq, NeMo, lhotse and Kaldi.

They are parsed as data. The readers of lhotse and Kaldi would run any command that a manifest contains.
"""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from findsylls import InputError
from findsylls.data import archives, lhotse
from findsylls.data.columns import COLUMN_NAMES, Record, parse_row, select_audio_column, validate_segment
from findsylls.data.item import AudioItem
from findsylls.io.results import Failure
from findsylls.io.tables import read_csv
from findsylls.io.text import decode_text, read_bytes, read_text

MANIFEST_SUFFIXES = tuple(
    suffix + compression
    for suffix in (".txt", ".csv", ".tsv", ".jsonl", ".json", ".scp")
    for compression in ("", ".gz")
)


def is_manifest(path: Path) -> bool:
    """Whether `path` is named like a manifest, or is a Parquet file without audio."""
    if archives.is_parquet(path):
        return not archives.may_contain_audio(path)
    return path.name.lower().endswith(MANIFEST_SUFFIXES)


def read_manifest(path: Path) -> Iterator[AudioItem | Failure]:
    """Yield an item or a failure for each row. Raises `InputError` if the manifest itself is unreadable."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".txt":
        return (_make_item(path, Record(line)) for _, line in _read_lines(path))
    if suffix == ".scp":
        return _read_kaldi(path)
    if suffix in (".json", ".jsonl"):
        return _read_json(path)
    if suffix == ".tsv" and len(lines := [line for _, line in _read_lines(path)]) > 1:
        root, *rows = lines
        if "\t" not in root and re.fullmatch(r"[^\t]+\t\d+", rows[0]):  # fairseq: a directory, then paths and lengths
            return (_make_item(path, Record(Path(root, row.partition("\t")[0]))) for row in rows)
    table = _read_parquet_rows(path) if suffix == ".parquet" else read_csv(path, [], COLUMN_NAMES["audio"], _read_text)
    return _parse_rows(path, table, lambda row: parse_row(row, path.parent), "row" if suffix == ".parquet" else "line")


def _read_text(path: Path) -> str:
    try:
        return decode_text(gzip.decompress(read_bytes(path))) if path.suffix.lower() == ".gz" else read_text(path)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {error}") from error


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    return _split_lines(_read_text(path))


def _split_lines(text: str) -> Iterator[tuple[int, str]]:
    """The non-blank lines with their numbers."""
    return ((number, line.strip()) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip())


def _read_parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow as pa

    try:
        yield from enumerate(archives.iter_parquet_rows(path, 4096), 1)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: not a readable Parquet file ({error}).") from error


def _parse_rows(
    path: Path, rows: Iterable[tuple[int, Any]], parse: Callable[[Any], Record], unit: str = "line"
) -> Iterator[AudioItem | Failure]:
    for number, row in rows:
        try:
            yield _make_item(path, parse(row))
        except InputError as error:  # it concerns every row
            raise InputError(f"{path}, {unit} {number}: {str(error).removesuffix('.')}.") from error
        except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
            cause = f"missing key {error}" if isinstance(error, KeyError) else error
            yield Failure(str(path), f"{path}, {unit} {number}: {cause}.")


def _make_item(manifest: Path, record: Record) -> AudioItem:
    audio = record.audio.get("path") if isinstance(record.audio, dict) else record.audio
    if audio is None:
        raise ValueError(f"no file in any of the columns {', '.join(COLUMN_NAMES['audio'])}")
    path, *others = (_resolve_path(manifest, name) for name in (audio if isinstance(audio, list) else [audio]))
    item_id = record.id
    if item_id is None and record.start is None and record.channel is not None:
        item_id = f"{path.stem}-channel-{record.channel}"
    fields = item_id, record.start, record.end, record.channel
    return AudioItem(str(path), path, *fields, metadata=record.metadata, channel_files=tuple(others))


def _resolve_path(manifest: Path, name: str | Path) -> Path:
    """A relative path starts at the manifest, at Common Voice's `clips`, or, as in Kaldi, at the working directory."""
    path = manifest.parent / name
    if Path(name).is_absolute() or path.exists():
        return path
    return next(filter(Path.exists, (manifest.parent / "clips" / name, Path(name))), path)


def _read_json_entries(path: Path) -> tuple[Iterable[tuple[int, Any]], str]:
    """The numbered elements of a JSON array, or the unparsed lines of JSON Lines; and what the numbers count."""
    text = _read_text(path)
    if not re.match(r"\s*(\[|\{\s*?[\r\n])", text):
        return _split_lines(text), "line"
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: invalid JSON ({error}).") from error
    return enumerate(document if isinstance(document, list) else [document], 1), "entry"


def _read_json(path: Path) -> Iterator[AudioItem | Failure]:
    def load_entry(entry: Any) -> dict[str, Any]:
        if not isinstance(row := json.loads(entry) if isinstance(entry, str) else entry, dict):
            raise ValueError(f"expected a JSON object, not {type(row).__name__}")
        return row

    @cache
    def read_recordings() -> dict[str, Any]:
        entries, _ = _read_json_entries(path.with_name(path.name.replace("supervisions", "recordings")))
        return {entry["id"]: entry for entry in (load_entry(entry) for _, entry in entries)}

    def parse_entry(entry: Any) -> Record:
        row = load_entry(entry)
        if "recording_id" in row and select_audio_column(row) is None:  # a lhotse supervision
            row = row | {"recording": read_recordings()[row["recording_id"]], "supervisions": [row]}
        if lhotse.is_lhotse_entry(row):
            return lhotse.parse_entry(row)
        return parse_row(row, path.parent, duration_implies_start=True)

    entries, unit = _read_json_entries(path)
    return _parse_rows(path, entries, parse_entry, unit)


def _read_kaldi(path: Path) -> Iterator[AudioItem | Failure]:
    def read_mapping(file: Path) -> dict[str, str]:
        pairs = (line.split(maxsplit=1) for _, line in (_read_lines(file) if file.is_file() else ()))
        return {key: "".join(rest) for key, *rest in pairs}

    files = read_mapping(path)
    columns = {"text": read_mapping(path.with_name("text")), "speaker": read_mapping(path.with_name("utt2spk"))}

    def make_utterance(item_id: str, recording_id: str, *fields: Any) -> Record:
        if files[recording_id].endswith("|"):
            raise ValueError(f"{recording_id} is a command, and commands are never run; list the file itself")
        metadata = {name: column[item_id] for name, column in columns.items() if item_id in column}
        return Record(files[recording_id], item_id, *fields)._replace(metadata=metadata)

    def parse_segment(line: str) -> Record:
        item_id, recording_id, start, end, *rest = line.split()
        channel = int(rest[0]) + 1 if rest else None
        segment = validate_segment(float(start), None if float(end) == -1 else float(end))
        return make_utterance(item_id, recording_id, *segment, channel)

    if (segments := path.with_name("segments")).is_file():
        return _parse_rows(segments, _read_lines(segments), parse_segment)
    return _parse_rows(path, _read_lines(path), lambda line: make_utterance(line.split()[0], line.split()[0]))
