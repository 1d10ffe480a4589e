"""Praat TextGrids. praatio writes them. This module parses them, because praatio misreads some valid files."""

import io
import itertools
import math
import operator
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from findsylls import InputError
from findsylls.io.provenance import compute_block_checksums, compute_checksum, mark_edits
from findsylls.io.text import decode_text, read_bytes
from findsylls.io.tiers import Interval, Tier

# Like Praat, tokenize only quoted strings and standalone numbers, which handles the long, short and chronological
# formats. Comments and [indices] are skipped first, because they can contain both.
_SEPARATOR = r'[^"!\[0-9.+-]*+'
_TOKEN = re.compile(rf'{_SEPARATOR}(?:(?:\[[^\]\[\n]*+\]|![^\n]*+){_SEPARATOR})*+("[^"]*+(?:""[^"]*+)*+"|[^\s"]++|"|$)')
_INTERVAL_TIER, _POINT_TIER = "IntervalTier", "TextTier"
_BINARY_HEADER = b"ooBinaryFile\x08TextGrid"
# A TextGrid has no metadata, but Praat preserves every digit of a time. So each nucleus is rounded to 0.1 ms and holds
# two checksums below its microseconds: of its own syllable and nucleus, and of the whole vowel and IPA tiers.
_CHECKSUM_BASE, _CHECKSUM_UNIT_SECONDS = 316, 1e-11


def read_textgrid(path: Path) -> list[Tier]:
    """The tiers of a TextGrid in any of Praat's formats, unmodified."""
    data = read_bytes(path)
    try:
        tiers = _parse_binary(data) if data.startswith(_BINARY_HEADER) else _parse_text(decode_text(data))
        for tier in tiers:
            starts, ends, _ = zip((tier.start, tier.end, ""), *tier.intervals, strict=True)
            if not all(map(operator.le, starts, ends)) or not math.isfinite(sum(starts) + sum(ends)):
                raise ValueError(f"tier {tier.name!r} has a non-finite time, or an interval with end < start")
    except (StopIteration, RuntimeError, struct.error):
        raise InputError(f"{path}: the TextGrid is empty or truncated.") from None
    except (ValueError, IndexError, OverflowError) as error:
        raise InputError(f"{path}: not a valid TextGrid ({error}).") from error
    return _verify_checksums(tiers)


def serialize_textgrid(tiers: Sequence[Tier]) -> bytes:
    """Praat's long text format, in UTF-8."""
    from praatio.utilities import textgrid_io

    start = min(tier.start for tier in tiers)
    end = max(start + 1e-3, *(tier.end for tier in tiers))  # Praat rejects an empty time domain
    tiers = [tier if tier.is_point else tier._replace(intervals=_fill_gaps(tier, start, end)) for tier in tiers]
    records = []
    for tier in _store_checksums(tiers):
        entries: list[Any] = [point[::2] for point in tier.intervals] if tier.is_point else tier.intervals
        kind = _POINT_TIER if tier.is_point else _INTERVAL_TIER
        records.append({"class": kind, "name": tier.name, "entries": entries, "xmin": start, "xmax": end})
    textgrid = {"tiers": records, "xmin": start, "xmax": end}
    return textgrid_io.getTextgridAsStr(textgrid, "long_textgrid", False).encode(errors="backslashreplace")


def find_overlapping_intervals(tier: Tier) -> list[Interval]:
    """The labelled intervals that `serialize_textgrid` has to shorten or omit."""
    written = set(_fill_gaps(tier, tier.start, tier.start))
    return [interval for interval in tier.intervals if interval.label and not tier.is_point and interval not in written]


def _fill_gaps(tier: Tier, start: float, end: float) -> list[Interval]:
    """Praat requires contiguous intervals, so gaps become blank intervals and overlaps are trimmed."""
    intervals, time = [], start
    for interval in [*sorted(tier.intervals, key=lambda entry: (entry.start, -entry.end)), Interval(end, end, "")]:
        if interval.start > time:
            intervals.append(Interval(time, interval.start, ""))
        if interval.end > max(interval.start, time):
            intervals.append(Interval(max(interval.start, time), interval.end, interval.label))
        time = max(time, interval.end)
    return intervals


def _iter_output_groups(tiers: Sequence[Tier]) -> Iterator[list[int]]:
    """The indices of the tiers that are named like one speaker's output: syllables, nuclei, and any vowels and IPA."""
    for index, tier in enumerate(tiers):
        prefix, separator, suffix = tier.name.rpartition("nuclei")
        if tier.is_point and separator:
            nearest = sorted(range(len(tiers)), key=lambda other: abs(other - index))
            syllables, vowels, ipa = (
                [other for other in nearest if tiers[other][:2] == (prefix + level + suffix, False)][:1]
                for level in ("syllables", "vowels", "ipa")
            )
            if syllables:  # a vowel or IPA tier above them is the user's own
                yield [*syllables, index, *(other for other in vowels + ipa if other > min(*syllables, index))]


def _compute_nucleus_checksums(group: Sequence[Tier]) -> tuple[list[float], list[int], int]:
    """The rounded nucleus times, the checksum of each, and the checksum of the vowel and IPA tiers."""
    syllables, nuclei, *others = group
    points = [Interval(round(time, 4), round(time, 4), label) for time, _, label in nuclei.intervals]
    anchors = [point.start for point in points]
    checksums = compute_block_checksums([syllables, nuclei._replace(intervals=points)], anchors, _CHECKSUM_BASE - 1)
    return anchors, checksums, compute_checksum(_chain_intervals(others), _CHECKSUM_BASE - 1)


def _store_checksums(tiers: list[Tier]) -> list[Tier]:
    for indices in _iter_output_groups(tiers):
        if all(tiers[index].unedited for index in indices):
            anchors, checksums, shared = _compute_nucleus_checksums([tiers[index] for index in indices])
            nuclei, points = tiers[indices[1]], []
            for anchor, checksum, point in zip(anchors, checksums, nuclei.intervals, strict=True):
                time = round(anchor + (checksum * _CHECKSUM_BASE + shared) * _CHECKSUM_UNIT_SECONDS, 11)
                points.append(Interval(time, time, point.label))
            tiers[indices[1]] = nuclei._replace(intervals=points)
    return tiers


def _verify_checksums(tiers: list[Tier]) -> list[Tier]:
    for indices in _iter_output_groups(tiers):
        group = [tiers[index] for index in indices]
        times = [point.start for point in group[1].intervals]
        values = [round((time - round(time, 4)) / _CHECKSUM_UNIT_SECONDS) for time in times]
        if not any(values[1:]) and _is_unedited_legacy_output(group, len(tiers), values[0] if values else 0):
            group = mark_edits(group, [0.0], [True])
        elif _has_checksums(values):
            anchors, checksums, shared = _compute_nucleus_checksums(group)
            matches = [value // _CHECKSUM_BASE == checksum for value, checksum in zip(values, checksums, strict=True)]
            is_shared_match = any(value % _CHECKSUM_BASE == shared for value in itertools.compress(values, matches))
            group = mark_edits(group[:2], anchors, matches) + mark_edits(group[2:], [0.0], [is_shared_match])
        for index, tier in zip(indices, group, strict=True):
            tiers[index] = tier
    return tiers


def _has_checksums(values: Sequence[int]) -> bool:
    """One in a hundred times that were placed by hand has only such small digits, but few have none at all."""
    return 10 * sum(0 < value < _CHECKSUM_BASE**2 for value in values) > sum(map(bool, values))


def _is_unedited_legacy_output(group: Sequence[Tier], tier_count: int, first_value: int) -> bool:
    """Release 0.2.0 stored one checksum, in the nanoseconds of the first nucleus.

    Release 0.1.0 stored none, and wrote two numbered tiers with rounded times. Empty output has none either.
    """
    if first_value:
        return first_value == 100 * compute_checksum(_chain_intervals(group))
    syllables, nuclei = [interval for interval in group[0].intervals if interval.label], group[1].intervals
    numbers = [str(number) for number in range(1, len(nuclei) + 1)]
    is_numbered = all([entry.label for entry in entries] == numbers for entries in (syllables, nuclei))
    is_rounded = all(round(time, 4) == time for entry in syllables + nuclei for time in entry[:2])
    is_empty = not any(interval.label for interval in _chain_intervals(group))
    return is_numbered and is_rounded and (tier_count == 2 or is_empty)


def _chain_intervals(tiers: Sequence[Tier]) -> Iterator[Interval]:
    return itertools.chain.from_iterable(tier.intervals for tier in tiers)


def _parse_text(text: str) -> list[Tier]:
    tokens = filter(None, _TOKEN.findall(text.replace("\r\n", "\n").replace("\r", "\n")))
    kind = _parse_string(next(tokens))
    if "chronological" in kind:
        return _parse_chronological(tokens)
    if not kind.startswith("ooTextFile") or _parse_string(next(tokens)) != "TextGrid":
        raise ValueError("the header has a different file type")
    _start, _end, count = (float(next(tokens)) for _ in range(3)) if "<absent>" not in text[:200] else (0, 0, 0)
    tiers = [_parse_tier(tokens) for _ in range(int(count))]
    if (extra := next(tokens, None)) is not None:
        raise ValueError(f"unexpected {extra[:40]} after the declared number of intervals")
    return tiers


def _parse_string(token: str) -> str:
    if len(token) < 2 or token[0] != '"':
        raise ValueError(f"expected a quoted string, found {token[:40]}")
    return token[1:-1].replace('""', '"')


def _make_tier(kind: str, name: str, start: float, end: float) -> Tier:
    if kind not in (_INTERVAL_TIER, _POINT_TIER):
        raise ValueError(f"unknown tier class {kind[:40]!r}")
    return Tier(name, kind == _POINT_TIER, start, end, [])


def _parse_tier_header(tokens: Iterator[str]) -> Tier:
    return _make_tier(
        _parse_string(next(tokens)), _parse_string(next(tokens)), float(next(tokens)), float(next(tokens))
    )


def _parse_entries(tokens: Iterator[str], tier: Tier, count: int) -> None:
    width = 2 if tier.is_point else 3
    fields = list(itertools.islice(tokens, width * count))
    if len(fields) < width * count:
        raise StopIteration
    quoted = fields[width - 1 :: width]
    labels = {token: _parse_string(token) for token in set(quoted)}
    entries = zip(
        map(float, fields[::width]), map(float, fields[width - 2 :: width]), map(labels.get, quoted), strict=True
    )
    tier.intervals.extend(map(tuple.__new__, itertools.repeat(Interval), entries))  # avoids a Python call per entry


def _parse_tier(tokens: Iterator[str]) -> Tier:
    tier = _parse_tier_header(tokens)
    _parse_entries(tokens, tier, int(next(tokens)))
    return tier


def _parse_chronological(tokens: Iterator[str]) -> list[Tier]:
    _start, _end, count = (float(next(tokens)) for _ in range(3))
    tiers = [_parse_tier_header(tokens) for _ in range(int(count))]
    for number in map(int, tokens):
        if not 1 <= number <= len(tiers):
            raise ValueError(f"tier number {number} is out of range")
        _parse_entries(tokens, tiers[number - 1], 1)
    return tiers


def _parse_binary(data: bytes) -> list[Tier]:
    """Big-endian. A string is a length and ASCII bytes, or else 0xFFFF, a length in characters, and UTF-16."""
    file = io.BytesIO(data.removeprefix(_BINARY_HEADER))

    def read_value(layout: str) -> Any:
        return struct.unpack(f">{layout}", file.read(struct.calcsize(f">{layout}")))[0]

    def read_character() -> bytes:
        unit = read_value("2s")
        return unit + read_value("2s") if unit[0] & 0xFC == 0xD8 else unit

    def read_string() -> str:
        if (size := read_value("H")) < 0xFFFF:
            return read_value(f"{size}s").decode("latin-1")
        return b"".join(read_character() for _ in range(read_value("H"))).decode("utf-16-be")

    read_value("16s")  # the time domain of the TextGrid
    tiers = []
    for _ in range(read_value("I") if read_value("?") else 0):
        tier = _make_tier(
            read_value(f"{read_value('B')}s").decode("latin-1"), read_string(), read_value("d"), read_value("d")
        )
        for _ in range(read_value("I")):
            start = read_value("d")
            tier.intervals.append(Interval(start, start if tier.is_point else read_value("d"), read_string()))
        tiers.append(tier)
    return tiers
