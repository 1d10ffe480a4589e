"""Whether findsylls wrote some content, and whether it is unchanged.

Every output is stored with checksums of its content, and counts as unchanged only while they match. A file has one,
in a hidden file beside it. Tiers have one for each syllable, which locates the last edit. Theirs are stored inside the
annotation, so that they survive an editor's save and a move to another machine.
"""

import hashlib
import math
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path

from findsylls.io.atomic import atomic_write
from findsylls.io.tiers import Interval, Tier


def record_file(path: Path, content_path: Path, kind: str) -> None:
    """Record that an output of this `kind`, now in `content_path`, is about to be renamed to `path`."""
    # The current content stays in the record, in case the process is killed before the rename.
    records = [_compute_file_record(file, kind) for file in (content_path, path) if file.is_file()]
    with atomic_write(_get_record_path(path), durable=False) as temporary_path:
        temporary_path.write_bytes(b"\n".join(records) + b"\n")


def is_unchanged_file(path: Path, kind: str) -> bool:
    record_path = _get_record_path(path)
    return record_path.is_file() and _compute_file_record(path, kind) in record_path.read_bytes().splitlines()


def compute_checksum(intervals: Iterable[Interval], modulus: int = 999) -> int:
    """A checksum from 1 to `modulus` of the labelled `intervals`, with times rounded to 0.1 ms."""
    content = [(round(start * 1e4), round(end * 1e4), label) for start, end, label in intervals if label]
    return zlib.crc32(ascii(content).encode()) % modulus + 1


def compute_block_checksums(tiers: Sequence[Tier], anchors: Sequence[float], modulus: int) -> list[int]:
    """A checksum for each of the sorted times `anchors`, of the intervals that start after the previous one.

    It also covers the previous anchor and whether its own is the last, so the removal of a whole block is detected.
    """
    blocks = _split_blocks(tiers, anchors)
    return [
        compute_checksum([Interval(previous, block is blocks[-1], "block"), *block], modulus)
        for previous, block in zip([0.0, *anchors], blocks, strict=False)
    ]


def mark_edits(tiers: Sequence[Tier], anchors: Sequence[float], matches: Sequence[bool]) -> list[Tier]:
    """Set `unedited` or `edited_until`. `matches` tells for each anchor whether its stored checksum is right."""
    if all(matches):
        return [tier._replace(unedited=True) for tier in tiers]
    index = max(index for index, is_match in enumerate(matches) if not is_match)
    ends = [anchors[index], *(interval.end for interval in _split_blocks(tiers, anchors)[index])]
    return [tier._replace(edited_until=math.inf if index == len(anchors) - 1 else max(ends)) for tier in tiers]


def _split_blocks(tiers: Sequence[Tier], anchors: Sequence[float]) -> list[list[Interval]]:
    """The labelled intervals of each anchor. The last anchor also gets those that start after it."""
    blocks: list[list[Interval]] = [[] for _ in anchors]
    for tier in tiers if anchors else ():
        for interval in tier.intervals:
            if interval.label:
                blocks[bisect_left(anchors, interval.start, hi=len(anchors) - 1)].append(interval)
    return blocks


def _get_record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.findsylls")


def _compute_file_record(path: Path, kind: str) -> bytes:
    with path.open("rb") as file:
        return f"{kind} sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}".encode()
