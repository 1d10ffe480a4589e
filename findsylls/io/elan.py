"""ELAN annotation files (EAF). An output is the user's own XML document with tiers appended, so nothing is lost.

Times are integer milliseconds on ELAN's timeline, which starts at the `TIME_ORIGIN` of each media file.
"""

import itertools
import math
import mimetypes
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from findsylls import InputError
from findsylls.io.provenance import compute_block_checksums, compute_checksum, mark_edits
from findsylls.io.text import read_bytes
from findsylls.io.tiers import Interval, Tier

_Element = Any  # of lxml, which is imported only when it is needed
_CHECKSUM_MODULUS = 99_999
_INVALID_XML_CHARACTER = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# The date is constant, so that the output is reproducible.
_EMPTY_DOCUMENT = """<ANNOTATION_DOCUMENT AUTHOR="" DATE="1970-01-01T00:00:00Z" FORMAT="3.0" VERSION="3.0"
    xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
    xsi:noNamespaceSchemaLocation="http://www.mpi.nl/tools/elan/EAFv3.0.xsd">
    <HEADER MEDIA_FILE="" TIME_UNITS="milliseconds"/><TIME_ORDER/>
</ANNOTATION_DOCUMENT>"""


def read_elan(path: Path, recording: Path | None, apply_time_origin: bool) -> list[Tier]:
    """The tiers on the clock of `recording`, or with ELAN's own times. Tiers without times come last."""
    root = _parse_document(path)
    tiers, untimed_tiers = [], []
    try:
        origin = _get_time_origin(root, path, recording) if apply_time_origin else 0
        slot_times = _read_slot_times(root)
        annotations = {entry.attrib["ANNOTATION_ID"]: entry for entry in root.iterfind("TIER/ANNOTATION/*")}
        sibling_counts = Counter((_get_tier(entry), entry.get("ANNOTATION_REF")) for entry in annotations.values())

        def resolve_times(entry: _Element) -> tuple[int | None, int | None]:
            if (parent_id := entry.get("ANNOTATION_REF")) is None:
                return slot_times[entry.attrib["TIME_SLOT_REF1"]], slot_times[entry.attrib["TIME_SLOT_REF2"]]
            is_subdivision = sibling_counts[_get_tier(entry), parent_id] > 1
            return (None, None) if is_subdivision else resolve_times(annotations[parent_id])

        for element in root.iterfind("TIER"):
            name = element.attrib["TIER_ID"]
            spans: list[Any] = [
                (*resolve_times(entry), entry.findtext("ANNOTATION_VALUE", ""))
                for entry in element.iterfind("ANNOTATION/*")
            ]
            if any(None in span for span in spans):
                untimed_tiers.append(_make_tier(name, [])._replace(is_timed=False))
            elif any(end < start for start, end, _ in spans):
                raise ValueError(f"tier {name!r} has an annotation with end < start")
            else:
                tiers.append(_shift_tier(_verify_checksums(root, element, _make_tier(name, spans)), origin))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path}: not a valid ELAN file (missing attribute or id {error}).") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a valid ELAN file ({error}).") from error
    return tiers + untimed_tiers


def serialize_elan(tiers: Sequence[Tier], path: Path, recording: Path, original: Path | None = None) -> bytes:
    """The ELAN file `original`, or a new document, with the interval `tiers` appended, to be saved as `path`."""
    from lxml import etree

    root = _parse_document(original) if original else etree.fromstring(_EMPTY_DOCUMENT)
    _check_characters("the recording's path", str(recording.absolute()))
    origin = _get_time_origin(root, original or path, recording)
    _link_media(root, path, recording, original)
    counter = _get_property(root, "lastUsedAnnotationId")
    used_ids = [counter.text or "", *root.xpath("//@*[substring(name(), string-length(name()) - 2) = '_ID']")]
    last_id = max((int(match[1]) for text in used_ids if (match := re.fullmatch(r"(?:a|ts)?(\d+)", text))), default=0)
    time_order, linguistic_type = root.find("TIME_ORDER"), _add_linguistic_type(root)
    slot_numbers = itertools.count(last_id + 1)

    def add_slot(milliseconds: int) -> str:
        slot_id = f"ts{next(slot_numbers)}"
        etree.SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=slot_id, TIME_VALUE=str(milliseconds))
        return slot_id

    for tier in tiers:
        _check_characters("a tier name", tier.name)
        name = _make_unique_name(tier.name, root.xpath("TIER/@TIER_ID"))
        element = etree.Element("TIER", LINGUISTIC_TYPE_REF=linguistic_type, TIER_ID=name)
        root.xpath("TIME_ORDER | TIER")[-1].addnext(element)
        spans = [
            (max(round(1000 * start) - origin, 0), round(1000 * end) - origin, label)
            for start, end, label in tier.intervals
            if label
        ]
        spans = [(start, end, label) for start, end, label in spans if end > start]
        for start, end, label in spans:
            _check_characters(f"the label at {(start + origin) / 1000} s in tier {name!r}", label)
            last_id += 1
            ids = {"ANNOTATION_ID": f"a{last_id}", "TIME_SLOT_REF1": add_slot(start), "TIME_SLOT_REF2": add_slot(end)}
            annotation = etree.SubElement(etree.SubElement(element, "ANNOTATION"), "ALIGNABLE_ANNOTATION", ids)
            etree.SubElement(annotation, "ANNOTATION_VALUE").text = label
        if tier.unedited:
            _store_checksums(root, element, _make_tier(name, spans))
    counter.text = str(last_id)
    _sort_slots(time_order)
    etree.indent(root, "    ")
    return etree.tostring(root.getroottree(), encoding="UTF-8", xml_declaration=True) + b"\n"


def _parse_document(path: Path) -> _Element:
    from lxml import etree

    try:
        root = etree.fromstring(read_bytes(path))
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path}: not a valid ELAN file ({error.msg}).") from error
    if root.tag != "ANNOTATION_DOCUMENT" or root.find("HEADER") is None or root.find("TIME_ORDER") is None:
        raise InputError(f"{path}: not a valid ELAN file (expected ANNOTATION_DOCUMENT with HEADER and TIME_ORDER).")
    if (units := root.find("HEADER").get("TIME_UNITS", "milliseconds")) != "milliseconds":
        raise InputError(f"{path}: unsupported TIME_UNITS={units!r}, expected 'milliseconds'.")
    return root


def _get_tier(annotation: _Element) -> _Element:
    return annotation.getparent().getparent()


def _make_tier(name: str, spans: list[tuple[int, int, str]]) -> Tier:
    intervals = [Interval(start / 1000, end / 1000, label) for start, end, label in spans]
    return Tier(name, False, 0.0, math.inf, sorted(intervals))


def _shift_tier(tier: Tier, origin: int) -> Tier:
    """Convert from ELAN's timeline to that of a media file, whose `TIME_ORIGIN` is `origin`."""
    if not (offset := origin / 1000):
        return tier
    intervals = [
        Interval(round(start + offset, 3), round(end + offset, 3), text) for start, end, text in tier.intervals
    ]
    return tier._replace(intervals=intervals, edited_until=tier.edited_until and tier.edited_until + offset)


def _read_slot_times(root: _Element) -> dict[str, int | None]:
    """The time of each slot. As in ELAN, unaligned slots divide the time between their neighbours on a tier evenly."""
    times = {
        slot.attrib["TIME_SLOT_ID"]: int(slot.get("TIME_VALUE")) if slot.get("TIME_VALUE") else None
        for slot in root.iterfind("TIME_ORDER/TIME_SLOT")
    }
    parents = {tier.get("TIER_ID"): tier.get("PARENT_REF") for tier in root.iterfind("TIER")}

    def get_depth(name: str | None) -> int:
        return 0 if name is None else 1 + get_depth(parents[name])

    for tier in sorted(root.iterfind("TIER"), key=lambda tier: get_depth(tier.get("TIER_ID"))):
        entries = tier.iterfind("ANNOTATION/ALIGNABLE_ANNOTATION")
        successors = {entry.attrib["TIME_SLOT_REF1"]: entry.attrib["TIME_SLOT_REF2"] for entry in entries}
        for first in [slot for slot in successors if times[slot] is not None]:
            chain = [successors.pop(first)]
            while times[chain[-1]] is None and chain[-1] in successors:
                chain.append(successors.pop(chain[-1]))
            start, end = times[first], times[chain[-1]]
            if start is not None and end is not None:
                times |= {slot: start + step * ((end - start) // len(chain)) for step, slot in enumerate(chain[:-1], 1)}
    return times


def _sort_slots(time_order: _Element) -> None:
    """ELAN keeps slots in time order. An unaligned one stays after its predecessor."""
    time, times = 0, {}
    for slot in time_order:
        time = times[slot] = int(slot.get("TIME_VALUE") or time)
    time_order[:] = sorted(times, key=times.__getitem__)


def _get_media_name(media: _Element) -> Path:
    url = media.get("MEDIA_URL") or media.get("RELATIVE_MEDIA_URL", "")
    return _normalize_name(re.split(r"[/\\]", url)[-1])


def _normalize_name(name: str) -> Path:
    """Other tools percent-encode the URL, and file systems differ in case and in Unicode form."""
    return Path(unicodedata.normalize("NFC", unquote(name)).casefold())


def _get_time_origin(root: _Element, path: Path, recording: Path | None) -> int:
    """The `TIME_ORIGIN` of `recording`, or else of the audio that has the name of the annotation `path`."""
    name, media = _normalize_name((recording or path).name), root.findall("HEADER/MEDIA_DESCRIPTOR")
    media = (
        [entry for entry in media if _get_media_name(entry) == name]
        or [entry for entry in media if _get_media_name(entry).stem == name.stem]
        or [entry for entry in media if name.stem.startswith(_get_media_name(entry).stem)]
        or media
    )
    media = [entry for entry in media if entry.get("MIME_TYPE", "").startswith("audio")] or media
    if len(origins := {int(entry.get("TIME_ORIGIN") or 0) for entry in media}) > 1:
        names = ", ".join(str(_get_media_name(entry)) for entry in media)
        raise InputError(
            f"{path}: its media ({names}) differ in TIME_ORIGIN, and none is named {name.stem!r}. "
            "Give the recording and the annotation the name of one of them."
        )
    return origins.pop() if origins else 0


def _link_media(root: _Element, path: Path, recording: Path, original: Path | None) -> None:
    """Make relative URLs resolve from `path`. ELAN neither writes nor reads percent-encoding."""

    def set_relative_url(element: _Element, attribute: str, target: Path) -> None:
        if target.absolute().drive == path.absolute().drive:
            relative = Path(os.path.relpath(target, path.parent)).as_posix()
            element.set(attribute, relative if relative.startswith("../") else f"./{relative}")

    header = root.find("HEADER")
    if header.find("MEDIA_DESCRIPTOR") is None:
        is_video = (mimetypes.guess_type(recording.name)[0] or "").startswith("video")
        mime_type = "audio/x-wav" if recording.suffix.lower() == ".wav" else "video/*" if is_video else "audio/*"
        url = "file:///" + Path(os.path.abspath(recording)).as_posix().lstrip("/")  # noqa: PTH100
        header.insert(0, header.makeelement("MEDIA_DESCRIPTOR", MEDIA_URL=url, MIME_TYPE=mime_type))
    for element, attribute in itertools.product(header.iterfind("*"), ("RELATIVE_MEDIA_URL", "RELATIVE_LINK_URL")):
        if original and (url := element.get(attribute)):
            set_relative_url(element, attribute, original.parent / re.sub(r"^file:/*(?=\.)", "", url))
    media = header.iterfind("MEDIA_DESCRIPTOR")
    if len(matches := [entry for entry in media if _get_media_name(entry) == _normalize_name(recording.name)]) == 1:
        set_relative_url(matches[0], "RELATIVE_MEDIA_URL", recording)


def _add_linguistic_type(root: _Element) -> str:
    name = _make_unique_name("findsylls", root.xpath("LINGUISTIC_TYPE/@LINGUISTIC_TYPE_ID"))
    element = root.makeelement("LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID=name, TIME_ALIGNABLE="true")
    root.xpath("TIME_ORDER | TIER | LINGUISTIC_TYPE")[-1].addnext(element)
    return name


def _get_property(root: _Element, name: str) -> _Element:
    """The header's property `name`, which is added if it is missing."""
    if not root.xpath("HEADER/PROPERTY[@NAME = $name]", name=name):
        root.find("HEADER").append(root.makeelement("PROPERTY", NAME=name))
    return root.xpath("HEADER/PROPERTY[@NAME = $name]", name=name)[0]


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    candidates: Iterator[str] = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _check_characters(description: str, text: str) -> None:
    if match := _INVALID_XML_CHARACTER.search(text):
        raise InputError(f"{description} contains U+{ord(match[0]):04X}, which an ELAN file cannot hold.")


def _store_checksums(root: _Element, element: _Element, tier: Tier) -> None:
    """They are in a header property that the tier's ANNOTATOR names, so they survive a renaming of the tier."""
    anchors = [interval.start for interval in tier.intervals] or [0.0]
    checksums = compute_block_checksums([tier], anchors, _CHECKSUM_MODULUS)
    text = " ".join(f"{anchor}:{checksum}" for anchor, checksum in zip(anchors, checksums, strict=True))
    element.set("ANNOTATOR", name := f"findsylls {zlib.crc32(text.encode())}")
    _get_property(root, name).text = text


def _verify_checksums(root: _Element, element: _Element, tier: Tier) -> Tier:
    if not re.fullmatch(r"findsylls \d+", name := element.get("ANNOTATOR", "")):
        return tier
    if not (pairs := re.findall(r"(\d+\.\d+):(\d+)", _get_property(root, name).text or "")):
        # Release 0.2.0 stored one checksum, on the clock of the first media file.
        origin = int(root.xpath("string(HEADER/MEDIA_DESCRIPTOR[1]/@TIME_ORIGIN)") or 0)
        checksum = compute_checksum(_shift_tier(tier, origin).intervals)
        return mark_edits([tier], [0.0], [name == f"findsylls {checksum}"])[0]
    anchors = [float(anchor) for anchor, _ in pairs]
    checksums = compute_block_checksums([tier], anchors, _CHECKSUM_MODULUS)
    return mark_edits([tier], anchors, [int(pair[1]) == value for pair, value in zip(pairs, checksums, strict=True)])[0]
