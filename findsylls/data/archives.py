"""Readers of corpora that contain their audio: WebDataset and lhotse Shar tar shards, and Parquet files."""

import gzip
import json
import posixpath
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Self

from findsylls import InputError
from findsylls.data.columns import Record, match_columns
from findsylls.data.hugging_face import read_saved_dataset
from findsylls.data.lhotse import get_cut_metadata
from findsylls.data.records import to_record
from findsylls.io.audio import AUDIO_SUFFIXES
from findsylls.io.text import decode_text

ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".parquet")
_MAX_METADATA_BYTES = 1 << 20
# Names such as `corpus.0001.wav` put a whole shard under one key. Above this size it is split at the last dot.
_MAX_SAMPLE_BYTES = 1 << 28
_SHAR_NAME = re.compile(r"(\w+)\.(\d+)\.(tar|jsonl|jsonl\.gz)")
_TAR_ERRORS = (OSError, EOFError, tarfile.TarError, zlib.error)

_Members = list[tuple[str, Any]]  # each name with its bytes, or with the exception that reading it caused


def read_archive(path: Path) -> Iterator[Record]:
    """Read a shard, or a directory from `save_to_disk`. Corruption raises `InputError` after the records before it."""
    import pyarrow as pa

    reader = read_saved_dataset if path.is_dir() else _read_parquet if is_parquet(path) else _read_tar
    try:
        yield from reader(path)
    except InputError as error:
        raise InputError(f"{path}: {error}.") from error
    except (*_TAR_ERRORS, pa.ArrowException, ValueError, KeyError) as error:
        raise InputError(f"{path}: not a readable shard ({error}).") from error


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def may_contain_audio(path: Path) -> bool:
    """False for a readable tar or Parquet file without audio. Reading any other reports why it is unreadable."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not path.is_file():
        return True
    with suppress(*_TAR_ERRORS, pa.ArrowException):
        if not is_parquet(path):
            with _open_tar(path) as archive:
                return any(map(_is_audio_name, (member.name for member in iter(archive.next, None))))
        schema = pq.read_schema(path)
        audio_columns = match_columns(tuple(schema.names))["audio"]
        return any(
            {"bytes", "array"} & set(field.type.names)
            if pa.types.is_struct(field.type)
            else field.name in audio_columns and re.search("binary|list", str(field.type))
            for field in schema
        )
    return True


def find_shar_recordings(path: Path) -> Path | None:
    """For any file of a lhotse Shar shard, such as `cuts.000000.jsonl.gz`, return the one that has its audio."""
    match = _SHAR_NAME.fullmatch(path.name)
    recordings = path.with_name(f"recording.{match[2]}.tar") if match else None
    return recordings if recordings and _find_shar_cuts(recordings) and recordings.is_file() else None


def iter_parquet_rows(path: Path, batch_size: int) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(batch_size, use_threads=False):
            yield from batch.to_pylist()


def _read_parquet(path: Path) -> Iterator[Record]:
    for record in map(to_record, iter_parquet_rows(path, 16)):
        audio = record.audio if isinstance(record.audio, dict) else {}
        is_reference = audio.get("path") and audio.get("bytes") is None and "array" not in audio
        yield record._replace(audio=path.parent / audio["path"]) if is_reference else record


def _find_shar_cuts(path: Path) -> Path | None:
    if not (match := _SHAR_NAME.fullmatch(path.name)):
        return None
    return next(filter(Path.is_file, (path.with_name(f"cuts.{match[2]}.jsonl{end}") for end in (".gz", ""))), None)


def _read_tar(path: Path) -> Iterator[Record]:
    if (cuts_path := _find_shar_cuts(path)) is None:
        for key, members in _iter_samples(path, is_shar=False):
            yield from _split_sample(key, members)
        return
    with (gzip.open if cuts_path.suffix == ".gz" else open)(cuts_path, "rb") as lines:
        cuts = {cut["id"]: cut for cut in map(json.loads, lines)}
    for key, members in _iter_samples(path, is_shar=True):
        for record in _split_sample(key, members):
            yield record._replace(metadata=get_cut_metadata(cuts.pop(key, {})))
    for cut_id in cuts:
        yield Record(ValueError(f"{cuts_path.name} lists this cut, but the shard lacks its audio."), cut_id)


def _iter_samples(path: Path, is_shar: bool) -> Iterator[tuple[str, _Members]]:
    """Group consecutive members by key, which ends at the first dot in WebDataset, and at the last in Shar."""
    for key, members in groupby(_iter_members(path), lambda member: _get_key(member[0], is_shar)):
        head, size = [], 0
        for member in members:
            head.append(member)
            if (size := size + len(member[1] if isinstance(member[1], bytes) else b"")) > _MAX_SAMPLE_BYTES:
                break
        if size <= _MAX_SAMPLE_BYTES or {_get_stem(name) for name, _ in head} == {key}:
            yield key, [*head, *members]  # noqa: B031 (it continues after `head`)
        else:
            parts = groupby(chain(head, members), lambda member: _get_stem(member[0]))  # noqa: B031
            yield from ((stem, list(part)) for stem, part in parts)


class _StrictTarInfo(tarfile.TarInfo):
    """`tarfile` takes a truncated or corrupt header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.TruncatedHeaderError, tarfile.InvalidHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from error


def _open_tar(path: Path) -> tarfile.TarFile:
    """`ignore_zeros` continues after an end marker, as in concatenated archives."""
    return tarfile.open(path, tarinfo=_StrictTarInfo, ignore_zeros=True)


def _iter_members(path: Path) -> Iterator[tuple[str, Any]]:
    with _open_tar(path) as archive:
        if (first := archive.next()) is None:
            raise InputError("the shard has no members")
        for member in chain([first], iter(archive.next, None)):
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would retain every header
            name = member.name.removeprefix("./")
            if name.rpartition("/")[2].startswith("."):
                continue
            if member.isfile():
                is_needed = _is_audio_name(name) or member.size < _MAX_METADATA_BYTES
                yield name, archive.extractfile(member).read() if is_needed else None  # type: ignore[union-attr]
            elif _is_audio_name(name) and not member.isdir():
                yield (
                    name,
                    ValueError(f"a link to {member.linkname}; create the shard with `tar -h --hard-dereference`."),
                )


def _get_key(name: str, is_shar: bool) -> str:
    directory, slash, base_name = name.rpartition("/")
    return _get_stem(name) if is_shar else directory + slash + base_name.partition(".")[0]


def _split_sample(key: str, members: _Members) -> Iterator[Record]:
    """A record for each audio member. Another member belongs to the audio with the same stem, or else to all."""
    audio_members = [(name, data) for name, data in members if _is_audio_name(name)]
    stem_counts = Counter(_get_stem(name) for name, _ in audio_members)
    metadata: dict[str | None, dict[str, Any]] = {}
    for name, data in members:
        if data is not None and not _is_audio_name(name):
            stem = _get_stem(name) if _get_stem(name) in stem_counts else None
            metadata[stem] = _parse_metadata(name[len(stem or key) + 1 :].lower(), data) | metadata.get(stem, {})
    for name, data in audio_members or [(key, None)]:
        stem = _get_stem(name)
        item_id = key if len(audio_members) < 2 else stem if stem_counts[stem] == 1 else name
        yield Record(data, item_id, metadata=metadata.get(None, {}) | metadata.get(stem, {}) | {"id": item_id})


def _get_stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _is_audio_name(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in AUDIO_SUFFIXES


def _parse_metadata(extension: str, data: bytes) -> dict[str, Any]:
    if extension == "json":
        with suppress(ValueError, TypeError):  # invalid JSON is kept as text, like any other member
            return dict(json.loads(data))
    return dict.fromkeys(("txt", "text") if extension == "txt" else (extension,), decode_text(data).strip())
