"""Reading and writing annotation files by suffix: TextGrids, ELAN files and TIMIT label files."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from findsylls import SAMPLE_RATE, InputError
from findsylls.io.atomic import atomic_write
from findsylls.io.elan import read_elan, serialize_elan
from findsylls.io.text import read_text
from findsylls.io.textgrid import find_overlapping_intervals, read_textgrid, serialize_textgrid
from findsylls.io.tiers import Interval, Tier

ANNOTATION_SUFFIXES = (".textgrid", ".eaf", ".phn")  # in order of precedence among files with the same stem
OUTPUT_SUFFIX_PATTERN = re.compile(r"\.findsylls(-\d+)?$")  # ends the stem of an output whose path already existed


def read_tiers(path: Path, recording: Path | None = None, apply_time_origin: bool = True) -> list[Tier]:
    """`recording` selects the time origin of an ELAN file with several media files.

    To inspect a file whose recording is not known yet, pass `apply_time_origin=False`.
    """
    if _is_elan(path):
        return read_elan(path, recording, apply_time_origin)
    if path.suffix.lower() != ".phn":
        return read_textgrid(path)
    word_files = [file for file in (path.with_suffix(".WRD"), path.with_suffix(".wrd")) if file.is_file()]
    return [_read_timit_tier(path, "phones"), *(_read_timit_tier(file, "words") for file in word_files[:1])]


def write_tiers(path: Path, tiers: Sequence[Tier], recording: Path, original: Path | None = None) -> Path:
    """Write the tiers of the annotation `original` and then `tiers`, in the format of `path`. Returns the path used.

    An existing file with different content is never replaced: the output is then named NAME.findsylls.SUFFIX.
    """
    if original is not None and not (_is_elan(path) and _is_elan(original)):
        copied, original = _convert_tiers(original, recording, _is_elan(path)), None
        end = max([*(tier.end for tier in tiers), *(interval.end for tier in copied for interval in tier.intervals)])
        tiers = [*(tier._replace(end=min(tier.end, end)) for tier in copied), *tiers]  # ELAN tiers are unbounded
    if _is_elan(path):
        data = serialize_elan([tier for tier in tiers if not tier.is_point], path, recording, original)
    else:
        data = serialize_textgrid(tiers)
    tags = itertools.chain(["", ".findsylls"], (f".findsylls-{number}" for number in itertools.count(2)))
    candidates = (path.with_name(path.stem + tag + path.suffix) for tag in tags)
    target = next(file for file in candidates if not file.exists() or (file.is_file() and file.read_bytes() == data))
    with atomic_write(target, durable=False) as temporary_path:
        temporary_path.write_bytes(data)
    return target


def _convert_tiers(original: Path, recording: Path, to_elan: bool) -> list[Tier]:
    """The tiers of `original`, for a copy in another format. A warning names what that format cannot hold."""
    tiers, losses = read_tiers(original, recording), []
    for tier in tiers:
        if not tier.is_timed:
            losses.append(f"tier {tier.name!r}, whose annotations have no times")
        elif to_elan and tier.is_point:
            losses.append(f"the point tier {tier.name!r}")
        elif not to_elan and (intervals := find_overlapping_intervals(tier)):
            times = ", ".join(f"{interval.start:g}" for interval in intervals[:10]) + ", ..." * (len(intervals) > 10)
            losses.append(f"the overlapping or empty annotations of tier {tier.name!r} at {times} s")
    if losses:
        logging.getLogger("findsylls").warning(
            "%s: its copy as %s cannot hold %s.",
            original,
            "an ELAN file" if to_elan else "a TextGrid",
            "; ".join(losses),
        )
    return [tier for tier in tiers if tier.is_timed]


def _is_elan(path: Path) -> bool:
    return path.suffix.lower() == ".eaf"


def _read_timit_tier(path: Path, name: str) -> Tier:
    intervals = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := re.fullmatch(r"\s*(\d+)\s+(\d+)\s+(\S.*)", line):
            intervals.append(Interval(int(fields[1]) / SAMPLE_RATE, int(fields[2]) / SAMPLE_RATE, fields[3].strip()))
        elif line.strip():
            raise InputError(f"{path}, line {number}: expected a start sample, an end sample and a label.")
    if not intervals and name == "phones":
        raise InputError(f"{path}: the label file is empty.")
    # A word file omits the final silence, so its last interval does not end the annotated range.
    end = max((interval.end for interval in intervals), default=0.0) if name == "phones" else float("inf")
    return Tier(name, False, 0.0, end, intervals)
