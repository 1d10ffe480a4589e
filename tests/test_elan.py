"""Reading ELAN files by their schema, and appending tiers to them."""

import itertools
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import SAMPLE

from findsylls import InputError, evaluate, rates, syllabify
from findsylls.io.annotation import read_tiers, write_tiers
from findsylls.io.tiers import Interval, Tier

# The sequences of EAFv3.0.xsd.
DOCUMENT_ORDER = [
    *("LICENSE", "HEADER", "TIME_ORDER", "TIER", "LINGUISTIC_TYPE", "LOCALE", "LANGUAGE", "CONSTRAINT"),
    *("CONTROLLED_VOCABULARY", "LEXICON_REF", "REF_LINK_SET", "EXTERNAL_REF"),
]
HEADER_ORDER = ["MEDIA_DESCRIPTOR", "LINKED_FILE_DESCRIPTOR", "PROPERTY"]
REQUIRED_ATTRIBUTES = {
    "ANNOTATION_DOCUMENT": {"AUTHOR", "DATE", "VERSION"},
    "MEDIA_DESCRIPTOR": {"MEDIA_URL", "MIME_TYPE"},
    "TIME_SLOT": {"TIME_SLOT_ID"},
    "TIER": {"TIER_ID", "LINGUISTIC_TYPE_REF"},
    "ALIGNABLE_ANNOTATION": {"ANNOTATION_ID", "TIME_SLOT_REF1", "TIME_SLOT_REF2"},
    "LINGUISTIC_TYPE": {"LINGUISTIC_TYPE_ID"},
}
OUTPUT = Tier("syllables", False, 0.0, 9.0, [Interval(3.0, 3.2, "1"), Interval(3.2, 3.5, '<&"ə>')], unedited=True)


def assert_valid(path):
    """Check the schema's element order, required attributes, keys and references."""
    root = ElementTree.parse(path).getroot()
    for parent, order in ((root, DOCUMENT_ORDER), (root.find("HEADER"), HEADER_ORDER)):
        assert [child.tag for child in parent] == sorted((child.tag for child in parent), key=order.index)
    assert all(REQUIRED_ATTRIBUTES.get(element.tag, set()) <= element.attrib.keys() for element in root.iter())

    def get_values(*names):
        return [element.get(name) for element in root.iter() for name in names if name in element.attrib]

    for keys, references in (
        (["TIME_SLOT_ID", "ANNOTATION_ID", "REF_LINK_ID"], ["TIME_SLOT_REF1", "TIME_SLOT_REF2", "ANNOTATION_REF"]),
        (["TIER_ID"], ["PARENT_REF"]),
        (["LINGUISTIC_TYPE_ID"], ["LINGUISTIC_TYPE_REF"]),
    ):
        assert len(get_values(*keys)) == len(set(get_values(*keys)))
        assert set(get_values(*references)) <= set(get_values(*keys))
    times = list(map(int, get_values("TIME_VALUE")))
    assert times == sorted(times) and all(time >= 0 for time in times)
    (last_id,) = root.findall("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']")
    assert all(int(name[1:]) <= int(last_id.text) for name in get_values("ANNOTATION_ID") if name[1:].isdigit())


def format_annotation(name, references, label="x", attributes=""):
    """`references` is a pair of slots, or the id of a parent annotation."""
    tag = "REF_ANNOTATION" if isinstance(references, str) else "ALIGNABLE_ANNOTATION"
    template = (
        'ANNOTATION_REF="{0}"' if isinstance(references, str) else 'TIME_SLOT_REF1="{0[0]}" TIME_SLOT_REF2="{0[1]}"'
    )
    return (
        f'<ANNOTATION><{tag} ANNOTATION_ID="{name}" {template.format(references)} {attributes}>'
        f"<ANNOTATION_VALUE>{label}</ANNOTATION_VALUE></{tag}></ANNOTATION>"
    )


def format_media(name, attributes=""):
    mime_type = "video/mp4" if name.endswith(".mp4") else "audio/*"
    return f'<MEDIA_DESCRIPTOR MEDIA_URL="file:///corpus/{name}" MIME_TYPE="{mime_type}" {attributes}/>'


def write_document(path, slots, tiers, header="", before="", after=""):
    """`tiers` maps a name, or a name and its parent's, to annotations."""
    slots = "".join(
        f'<TIME_SLOT TIME_SLOT_ID="{name}"' + ("/>" if time is None else f' TIME_VALUE="{time}"/>')
        for name, time in slots.items()
    )
    tiers = "".join(
        '<TIER LINGUISTIC_TYPE_REF="findsylls" '
        + (f'TIER_ID="{name}">' if isinstance(name, str) else f'TIER_ID="{name[0]}" PARENT_REF="{name[1]}">')
        + f"{''.join(annotations)}</TIER>"
        for name, annotations in tiers.items()
    )
    path.write_text(
        f'<ANNOTATION_DOCUMENT AUTHOR="" DATE="2020-01-01T00:00:00Z" VERSION="3.0">{before}<HEADER>{header}</HEADER>'
        f'<TIME_ORDER>{slots}</TIME_ORDER>{tiers}<LINGUISTIC_TYPE LINGUISTIC_TYPE_ID="findsylls"/>{after}'
        "</ANNOTATION_DOCUMENT>",
        encoding="utf-8",
    )
    return path


def write_random_document(path, generator):
    prefix, count = generator.choice(["ts", "a", "slot_", "T."]), generator.randrange(5)
    times = sorted(generator.sample(range(9000), 2 * count))
    slots = {f"{prefix}{100 + index}": time for index, time in enumerate(times)}
    labels = ["", " padded ", "two\nlines", "return&#13;", "&lt;&amp;", "故事", "<![CDATA[a<b]]>"]
    attributes = ["", 'CVE_REF="entry"', 'LANG_REF="eng"', 'EXT_REF="external"', 'SVG_REF="shape"']
    ids = [f"{generator.choice(['a', 'ann'])}{index + 1}" for index in range(count)]
    name = generator.choice(["syllables", "turns"])
    tiers = {
        name: [
            format_annotation(key, pair, generator.choice(labels), generator.choice(attributes))
            for key, pair in zip(ids, itertools.batched(slots, 2), strict=True)
        ],
        ("gloss", name): [format_annotation(f"g{key}", key, generator.choice(labels)) for key in ids],
        ("morphs", name): [format_annotation(f"m{key}_{part}", key) for key in ids for part in range(2)],
    }

    def sample_elements(*elements):
        return "".join(element for element in elements if generator.random() < 0.6)

    header = sample_elements(
        format_media("a.wav", f'TIME_ORIGIN="{generator.randrange(2000)}"'),
        '<LINKED_FILE_DESCRIPTOR LINK_URL="file:///a.csv" MIME_TYPE="text/plain"/>',
        '<PROPERTY NAME="URN">urn:example</PROPERTY>',
        '<PROPERTY NAME="lastUsedAnnotationId">1</PROPERTY>',
    )
    after = sample_elements(
        '<LOCALE LANGUAGE_CODE="en"/>',
        '<LANGUAGE LANG_ID="eng"/><!-- a comment -->',
        '<CONTROLLED_VOCABULARY CV_ID="codes"><CV_ENTRY_ML CVE_ID="entry"><CVE_VALUE LANG_REF="eng">x</CVE_VALUE>'
        "</CV_ENTRY_ML></CONTROLLED_VOCABULARY>",
        '<REF_LINK_SET LINK_SET_ID="links"><CROSS_REF_LINK REF_LINK_ID="a50" REF1="a1" REF2="a2"/></REF_LINK_SET>',
        '<EXTERNAL_REF EXT_REF_ID="external" TYPE="iso12620" VALUE="x"/>',
    )
    return write_document(path, slots, tiers, header, sample_elements("<LICENSE>CC0</LICENSE>"), after)


def contains_element(copy, original):
    """Whether `copy` has all of the attributes and text of `original`, and all of its children in order."""
    children = iter(copy)
    is_container = original.tag in ("HEADER", "TIME_ORDER", "TIER") or len(original)
    is_counter = original.get("NAME") == "lastUsedAnnotationId"
    return (
        copy.tag == original.tag
        and original.attrib.items() <= copy.attrib.items()
        and (is_container or is_counter or copy.text == original.text)
        and all(any(contains_element(candidate, child) for candidate in children) for child in original)
    )


@pytest.mark.parametrize("seed", range(40))
def test_copy_is_valid_and_loses_nothing(seed, tmp_path):
    original = write_random_document(tmp_path / "a.eaf", random.Random(seed))
    copy = write_tiers(original, [OUTPUT], tmp_path / "a.wav", original)
    assert_valid(copy)
    assert contains_element(ElementTree.parse(copy).getroot(), ElementTree.parse(original).getroot())
    assert copy.read_bytes().count(b"<!--") == original.read_bytes().count(b"<!--")
    copied = read_tiers(copy)
    appended = copied.pop(sum(tier.is_timed for tier in copied) - 1)
    assert copied == read_tiers(original) and appended.intervals == OUTPUT.intervals and appended.unedited


def test_media_urls_resolve_without_percent_encoding(tmp_path):
    recording = tmp_path / "my audio" / "сказка 1.wav"
    new = write_tiers(tmp_path / "out" / "a.eaf", [OUTPUT], recording)
    assert_valid(new)
    media = ElementTree.parse(new).find("HEADER/MEDIA_DESCRIPTOR")
    assert media.get("MEDIA_URL") == f"file://{recording}"
    assert media.get("RELATIVE_MEDIA_URL") == "../my audio/сказка 1.wav"

    header = format_media("b.mp4", 'RELATIVE_MEDIA_URL="./video/b.mp4"') + format_media(recording.name)
    original = write_document(tmp_path / "b.eaf", {}, {}, header)
    copy = ElementTree.parse(write_tiers(tmp_path / "out" / "b.eaf", [OUTPUT], recording, original))
    urls = [media.get("RELATIVE_MEDIA_URL") for media in copy.iter("MEDIA_DESCRIPTOR")]
    assert urls == ["../video/b.mp4", "../my audio/сказка 1.wav"]


@pytest.mark.parametrize(
    ("origins", "recording", "expected"),
    [
        ({"camera.mp4": 2000, "a.wav": 0}, None, 1.0),
        ({"camera.mp4": 0, "a.wav": 500}, "a.flac", 1.5),
        ({"a.mp4": 2000, "a.wav": 500}, None, 1.5),
        ({"a.mp4": 2000, "a.wav": 500}, "a.mp4", 3.0),
        ({"left.wav": 300, "right.wav": 300}, "a.wav", 1.3),
        ({"left.wav": 300, "right.wav": 400}, "a.wav", None),
    ],
)
def test_time_origin_is_the_recordings_own(origins, recording, expected, tmp_path):
    header = "".join(format_media(name, f'TIME_ORIGIN="{origin}"') for name, origin in origins.items())
    path = write_document(
        tmp_path / "a.eaf", {"s": 1000, "t": 2000}, {"x": [format_annotation("a1", ("s", "t"))]}, header
    )
    if expected is None:
        with pytest.raises(InputError, match="differ in TIME_ORIGIN"):
            read_tiers(path, Path(recording))
    else:
        assert read_tiers(path, recording and Path(recording))[0].intervals[0].start == expected


def test_unaligned_slots_are_interpolated_from_parent_to_child(tmp_path):
    slots = {"s": 1000, "p": None, "u": None, "v": None, "t": 1900}
    tiers = {
        ("phones", "words"): [format_annotation("a5", ("s", "p")), format_annotation("a6", ("p", "u"))],
        ("words", "turns"): [format_annotation(f"w{pair[0]}", pair) for pair in (("u", "v"), ("s", "u"), ("v", "t"))],
        "turns": [format_annotation("a1", ("s", "t"))],
    }
    phones, words, _ = read_tiers(write_document(tmp_path / "a.eaf", slots, tiers))
    assert [word.end for word in words.intervals] == [1.3, 1.6, 1.9]
    assert [phone.end for phone in phones.intervals] == [1.15, 1.3]


def test_nested_and_symbolic_annotations_are_named_in_textgrid_copy(tagger, tmp_path, caplog):
    shutil.copy(SAMPLE, tmp_path / "a.flac")
    slots = {"s": 100, "u": 1000, "v": 1300, "t": 5000}
    tiers = {"turns": [format_annotation("a1", ("s", "t"), "a long turn")]}
    write_document(tmp_path / "a.eaf", slots, tiers)
    (expected,) = syllabify(tmp_path, tagger, within="turns")
    tiers["turns"].append(format_annotation("a2", ("u", "v"), "a short remark"))
    tiers["morphs", "turns"] = [format_annotation(name, "a1") for name in ("a3", "a4")]
    write_document(tmp_path / "a.eaf", slots, tiers)
    (copy,) = syllabify(tmp_path, tagger, within="turns").save(tmp_path / "out")
    turns, _, nuclei, _ = read_tiers(copy)
    assert len(nuclei.intervals) == len(expected.times) > 15 and Interval(0.1, 5.0, "a long turn") in turns.intervals
    assert "tier 'morphs'" in caplog.text and "tier 'turns' at 1 s" in caplog.text
    assert len(rates(tmp_path / "a.flac", tagger, tier="turns").rows) == 2


def test_control_character_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"label at 1.0 s in tier 'syllables' contains U\+000B"):
        write_tiers(tmp_path / "a.eaf", [OUTPUT._replace(intervals=[Interval(1.0, 2.0, "a\vb")])], tmp_path / "a.wav")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new"),
    [('REF2="t"', 'REF2="missing"'), ('"2000"', '"two"'), ('"2000"', '"5"'), ("TIME_ORDER", "X"), ("</TIER>", "")],
)
def test_invalid_document_is_an_error(old, new, tmp_path):
    path = write_document(tmp_path / "a.eaf", {"s": 1000, "t": 2000}, {"x": [format_annotation("a1", ("s", "t"))]})
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match="a.eaf: not a valid ELAN file"):
        read_tiers(path)


def test_reference_is_on_the_clock_of_the_scored_recording(tmp_path):
    header = format_media("a.mp4", 'TIME_ORIGIN="2000"') + format_media("a.wav")
    tiers = {"syllables": [format_annotation("a1", ("s", "t"))]}
    write_document(tmp_path / "a.eaf", {"s": 1000, "t": 1200}, tiers, header)
    (tmp_path / "p.csv").write_text("file,start,end\na.mp4,3.0,3.2\n")
    assert evaluate(tmp_path, predictions=tmp_path / "p.csv", resamples=0).to_dict()["span"]["f1"] == 1


def test_recording_resolves_time_origin_that_annotation_name_does_not(tmp_path):
    header = format_media("a.flac", 'TIME_ORIGIN="2000"') + format_media("a.wav")
    tiers = {"syllables": [format_annotation("a1", ("s", "t"))]}
    write_document(tmp_path / "a.eaf", {"s": 1000, "t": 1200}, tiers, header)
    (tmp_path / "p.csv").write_text("file,start,end\na.flac,3.0,3.2\n")
    assert evaluate(tmp_path, predictions=tmp_path / "p.csv", resamples=0).to_dict()["span"]["f1"] == 1


def test_symbolic_subdivision_is_named_in_errors_and_keeps_its_name(tagger, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "a.flac")
    tiers = {"utterances": [format_annotation("a1", ("s", "t"))]}
    tiers["syllables", "utterances"] = [format_annotation(name, "a1") for name in ("a2", "a3")]
    write_document(tmp_path / "a.eaf", {"s": 100, "t": 2000}, tiers)
    with pytest.raises(InputError, match="'syllables' has no times, because it is a symbolic subdivision"):
        rates(tmp_path, tagger, tier="syllables")
    with pytest.raises(InputError, match=r"'syllables' \(without times\)"):
        evaluate(tmp_path, tagger)
    (copy,) = syllabify(tmp_path, tagger, within="utterances").save(tmp_path / "out", elan=True)
    assert [tier.name for tier in read_tiers(copy) if tier.unedited] == ["syllables (findsylls)", "vowels (findsylls)"]
